"""How an option is declared, parsed and explained."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tutee.errors import TuteeError, flag, listed, nearest, shorten
from tutee.options.names import OTHER_NAMES, RIVALS


def as_list(value: Any) -> Any:
    """Accept `a,b` from the shell, and one value where a list is allowed."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    if hasattr(value, "tolist"):
        return value.tolist()
    return [value] if isinstance(value, int | float) else value


def _as_names(value: Any) -> Any:
    value = as_list(value)
    return [str(name) for name in value] if isinstance(value, list | tuple | range) else value


def as_class_weight(value: Any) -> Any:
    if isinstance(value, str) and "=" in value:
        return dict(part.rpartition("=")[::2] for part in as_list(value))
    return {str(name): weight for name, weight in value.items()} if isinstance(value, Mapping) else value


def as_features(value: Any) -> Any:
    """Also accept {"fitnet": [("student.layer", "teacher.layer")], "attention": None}."""
    if not isinstance(value, Mapping):
        return [] if value == "none" else as_list(value)
    wishes = []
    for kind, pairs in value.items():
        pairs = pairs.items() if isinstance(pairs, Mapping) else [pairs] if isinstance(pairs, str | tuple) else pairs
        named = (
            [pair if isinstance(pair, str) else "=".join(pair) for pair in pairs if pair]
            if pairs is not True and pairs
            else []
        )
        wishes += [f"{kind}:{pair}" for pair in named] or [kind]
    return wishes


def as_number(value: Any) -> Any:
    """Also 10M, 1.5B, 500k and 4x."""
    if not isinstance(value, str) or not (match := re.fullmatch(r"(\d+\.?\d*) ?([kmbx])", value.strip().lower())):
        return value
    return round(float(match[1]) * {"k": 1e3, "m": 1e6, "b": 1e9, "x": 1}[match[2]], 3)


def as_rank(value: Any) -> Any:
    return {"true": 16, "false": None}.get(str(value).lower(), value)


Names = Annotated[list[str], BeforeValidator(_as_names), Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Function = str | Callable[..., Any]
ExpandedPath = Annotated[Path, BeforeValidator(lambda v: Path(v).expanduser() if isinstance(v, str) else v)]


def option(default: Any, text: str, *only: str, changes_result: bool = True) -> Any:
    """Declare an option. `only` names the cases in which it does anything, as `Options.refuse_idle` checks."""
    extra: dict[str, Any] = {"only": only, "changes_result": changes_result}
    return Field(default, description=text, json_schema_extra=extra)


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.model_fields:
                guess = nearest(OTHER_NAMES.get(name, str(name)), cls.model_fields)
                hint = f"Did you mean {guess}?" if guess else "The help lists the options."
                raise TuteeError(f"There is no option {name}. {hint}")
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as failure:
            problems = failure.errors()
            name = str(problems[0]["loc"][0])
            if problems[0]["type"] == "missing":
                raise TuteeError(f"{flag(name)} is needed. {cls.model_fields[name].description}") from None
            reasons = (p["msg"].removeprefix("Input should be ") for p in problems if p["loc"][0] == name)
            given = shorten(repr(values[name]))
            raise TuteeError(f"{flag(name)} cannot be {given}. Expected: {' or '.join(reasons)}.") from None

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for rivals in RIVALS:
            given = [flag(name) for name in rivals if getattr(self, name, None) is not None]
            if len(given) > 1:
                raise TuteeError(f"{' and '.join(given)} say the same thing two ways. Give one of them.")
        return self

    def replace(self, **values: Any) -> Self:
        return self.model_copy(update=values)

    @classmethod
    def trait(cls, name: str, trait: str) -> Any:
        extra = cls.model_fields[name].json_schema_extra
        assert isinstance(extra, dict)
        return extra[trait]

    @classmethod
    def choices(cls, name: str) -> list[str]:
        def within(kind: Any) -> list[str]:
            parts = get_args(kind)
            return list(parts) if get_origin(kind) is Literal else [own for part in parts for own in within(part)]

        return within(cls.model_fields[name].annotation)

    @classmethod
    def help(cls, name: str) -> str:
        """The option's text, with its choices and its default where the text does not give them."""
        field = cls.model_fields[name]
        text, choices = f"{field.description}", cls.choices(name)
        if not all(choice in text for choice in choices):
            text += f" One of {listed(choices)}."
        if not field.is_required() and field.default is not False and field.default not in (None, []):
            text += f" Default: {'on' if field.default is True else field.default}."
        return text

    def applicable(self, cases: set[str]) -> list[str]:
        needs = {name: self.trait(name, "only") for name in type(self).model_fields}
        return [name for name, only in needs.items() if not only or cases.intersection(only)]

    @classmethod
    def needs(cls, name: str) -> str:
        return ", or ".join(cls.trait(name, "only"))

    def refuse_changed(self, names: Iterable[str], why: str) -> None:
        """Raise for an option that every other run has a use for, unless it is at its default."""
        for name in names:
            if (value := getattr(self, name)) is not (usual := type(self).model_fields[name].default) and (
                usual is None or value != usual
            ):
                raise TuteeError(f"{flag(name)} does nothing {why}. Leave it out.")

    def refuse_idle(self, cases: set[str]) -> None:
        """Raise for an option that was given and does nothing, where only `cases` hold."""
        useful = self.applicable(cases)
        for name in sorted(self.model_fields_set - set(useful)):
            guess = nearest(name, useful)
            hint = f", or did you mean {flag(guess)}?" if guess else "."
            raise TuteeError(f"{flag(name)} does nothing here: it needs {self.needs(name)}. Leave it out{hint}")
