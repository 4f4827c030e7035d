"""The options as the shell has them: flags, a help in sections, and completion."""

from collections.abc import Callable
from typing import Any

import click
from click.shell_completion import CompletionItem, get_completion_class

from tutee import options
from tutee.errors import flag

FIRST = ("teacher", "student", "data", "out", "unlabelled", "eval_data")
REPEATABLE = ("teacher", "fallback")
OPTIONAL_VALUES: dict[str, dict[str, Any]] = {"lora": {"is_flag": False, "flag_value": "true"}}
USUAL_WORDS = {
    "loss": options.LOSSES,
    "metric": (*options.METRICS, *options.TEXT_METRICS),
    "features": options.FEATURES,
    "device": ("auto", "cpu", "cuda", "mps"),
}
"""For options that also take other values."""
MAIN, OTHERS = "Main options", "Other options"


class Flag(click.Option):
    """Its value stays text until the model parses it."""

    def __init__(self, model: type[options.Options], name: str) -> None:
        kind, only = model.model_fields[name].annotation, model.trait(name, "only")
        is_switch = kind in (bool, bool | None)
        super().__init__(
            [f"{flag(name)}/--no-{flag(name)[2:]}" if is_switch else flag(name), name],
            default=None,
            multiple=name in REPEATABLE and kind is Any and model is not options.SynthesisOptions,
            metavar=None if is_switch else name.rpartition("_")[2].upper(),
            help=model.help(name),
            **OPTIONAL_VALUES.get(name, {}),
        )
        self.words, self.is_place = USUAL_WORDS.get(name) or model.choices(name), kind is Any or "Path" in str(kind)
        headings = (heading for heading, cases in options.SECTIONS.items() if only and only[0] in cases)
        self.section = MAIN if name in FIRST else next(headings, OTHERS)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if self.is_place:
            return [CompletionItem(incomplete, "file")]
        return [CompletionItem(word) for word in self.words if word.startswith(incomplete)]


class Verbs(click.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, "train" if cmd_name in ("distill", "distil") else cmd_name)


class Verb(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            name = error.option_name.lstrip("-").replace("-", "_")
            if (meant := options.OTHER_NAMES.get(name, name)) in {
                own.name for own in self.params if isinstance(own, Flag)
            }:
                raise click.NoSuchOption(
                    error.option_name, f"No such option {error.option_name}. Did you mean {flag(meant)}?", ctx=ctx
                ) from None
            if (self.name, meant) == ("predict", "out"):
                raise click.UsageError("predict prints its lines. End the command with > FILE to keep them.") from None
            raise

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[Any]] = {heading: [] for heading in (MAIN, OTHERS, *options.SECTIONS)}
        for own in self.get_params(ctx):
            if isinstance(own, click.Option) and (record := own.get_help_record(ctx)):
                sections[getattr(own, "section", OTHERS)].append(record)
        filled = {heading: records for heading, records in sections.items() if records}
        for heading, records in filled.items():
            with formatter.section(heading if len(filled) > 1 else "Options"):
                formatter.write_dl(records)


def takes(model: type[options.Options]) -> Callable[[click.Command], click.Command]:
    """Give a command the model's options."""

    def decorate(command: click.Command) -> click.Command:
        names = sorted(model.model_fields.keys() - {"model"}, key=[*FIRST, *model.model_fields].index)
        command.params += [Flag(model, name) for name in names]
        return command

    return decorate


def given(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: (list(value) if len(value) > 1 else value[0]) if isinstance(value, tuple) else value
        for name, value in values.items()
        if value not in (None, ())
    }


def print_completion(ctx: click.Context, _: click.Parameter, shell: str | None) -> None:
    if shell and not ctx.resilient_parsing and (kind := get_completion_class(shell)):
        click.echo(kind(ctx.command, {}, "tutee", "_TUTEE_COMPLETE").source())
        ctx.exit()
