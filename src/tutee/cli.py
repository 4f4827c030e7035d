"""The shell's verbs. They are thin, and their options are generated from `tutee.options`."""

import atexit
import gc
import os
import signal
import sys
from pathlib import Path
from typing import Any

import click

import tutee
from tutee import options
from tutee.errors import TuteeError, counted, printable
from tutee.files import json_line
from tutee.flags import Verb, Verbs, given, print_completion, takes

PLACE = click.Path(readable=False)
"""It is completed as a path, and may be any name."""


def _show(text: object, report: Path | None = None) -> None:
    if os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ:  # under torchrun the first process speaks
        return
    click.echo(printable(str(text)))
    if report:
        click.echo(printable(f"\nReport: {report}"))


@click.group(cls=Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(tutee.__version__, prog_name="tutee")
@click.option(
    "--completion",
    type=click.Choice(["bash", "zsh", "fish"]),
    callback=print_completion,
    expose_value=False,
    is_eager=True,
    help="Print the script that completes verbs, options and values in this shell.",
)
def cli() -> None:
    """Distil a slow or costly model into a small one, and get an honest verdict on it."""


@takes(options.TrainOptions)
@cli.command(cls=Verb)
@click.argument("run_file", type=PLACE, required=False)
def train(run_file: str | None, **values: Any) -> None:
    """Distil a teacher into a student.

    Options may also come from a YAML file. The same command resumes an unfinished run.

    \b
    tutee train --teacher MODEL --data rows.csv --out student
    """
    from tutee.workflows.run_file import merged

    asked = options.TrainOptions.parse(merged(run_file, given(values)))
    if asked.dry_run:
        return _show(tutee.train(run_file, **given(values)))
    if asked.out is None:
        raise TuteeError("--out is needed. It is the folder for the student and its report.")
    return _show(tutee.train(run_file, **given(values)).report, asked.out / "report.html")


@takes(options.SynthesisOptions)
@cli.command(cls=Verb)
def synthesize(**values: Any) -> None:
    """Have a teacher write training rows, and filter them.

    It answers --data, invents more --seed-tasks, revises a student's drafts by --principles, or writes on --topics.
    """
    if not (values["out"] or values["dry_run"]):
        raise TuteeError("--out is needed. It is the JSONL file to write.")
    _show(tutee.synthesize(**given(values)))


@takes(options.PredictOptions)
@cli.command(cls=Verb)
@click.argument("model", type=PLACE)
def predict(model: str, **values: Any) -> None:
    """Print a JSON line for each row.

    It holds the label and the confidence, or the tags, score, embedding or completion.
    """
    rows = tutee.predict(model, **given(values))
    sys.stdout.flush()
    # JSON is UTF-8, whatever the console's code page.
    sys.stdout.buffer.writelines(json_line(row).encode() for row in rows)


@takes(options.EvaluateOptions)
@cli.command(cls=Verb)
@click.argument("model", type=PLACE)
def evaluate(model: str, **values: Any) -> None:
    """Score a model on labels or against a teacher."""
    _show(tutee.evaluate(model, **given(values)), values["out"] and Path(values["out"], "report.html"))


@takes(options.ExportOptions)
@cli.command(cls=Verb)
@click.argument("model", type=PLACE)
def export(model: str, **values: Any) -> None:
    """Write a model as an ONNX or GGUF file.

    The file is kept only if it agrees with the model.
    """
    _show(tutee.export(model, **given(values)))


@takes(options.StudyOptions)
@cli.command(cls=Verb)
@click.argument("run_file", type=PLACE, required=False)
def study(run_file: str | None, **values: Any) -> None:
    """Measure, over seeds, where the gain comes from."""
    from tutee.workflows.run_file import merged

    out = merged(run_file, given(values)).get("out")
    _show(tutee.study(file=run_file, **given(values)), out and Path(out, "study.json"))


@takes(options.DemoOptions)
@cli.command(cls=Verb)
def demo(**values: Any) -> None:
    """Distil a network for handwritten digits, offline."""
    _show(tutee.demo(**given(values)).report, options.DemoOptions.parse(values).out / "report.html")


@cli.group()
def cache() -> None:
    """List or clear the stored outputs of teachers."""


@takes(options.CacheOptions)
@cache.command("list", cls=Verb)
def list_cache(**values: Any) -> None:
    """Show each teacher in the cache."""
    entries = tutee.list_cache(**given(values))
    _show(f"{counted(len(entries), 'teacher')} in {options.CacheOptions.parse(values).cache_folder()}")
    for entry in entries:
        _show(
            "{id}  {precision}  {rows:>11,} rows  {bytes:>13,} bytes  {teacher}: {holds}".format(**entry)
            + " (paid)" * entry["paid"]
        )


@takes(options.ClearOptions)
@cache.command("clear", cls=Verb)
def clear_cache(**values: Any) -> None:
    """Remove stored outputs, sparing those that may have cost money."""
    removed = tutee.clear_cache(**given(values))
    _show(f"Removed {counted(sum(entry['rows'] for entry in removed), 'row')} of {counted(len(removed), 'teacher')}.")
    if spared := [entry for entry in tutee.list_cache(cache_dir=values["cache_dir"]) if entry["paid"]]:
        _show(f"Kept the answers of {counted(len(spared), 'paid teacher')}; --paid removes them too.")


class _Terminated(BaseException):
    """SIGTERM, as an exception, so that what is under way is put in order first."""


def _terminate(*_: Any) -> None:
    raise _Terminated


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # the process is Tutee's own
        # Importing torch and transformers makes millions of objects, which the collector need not keep visiting.
        gc.set_threshold(100_000, 50)
        atexit.register(gc.freeze)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _terminate)
    try:
        cli(arguments, prog_name="tutee")
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    except TuteeError as error:
        click.echo(printable(str(error)), err=True)
        sys.exit(2)
