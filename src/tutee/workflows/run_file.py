"""run.yaml: a run's options, to read and to write."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from tutee import files
from tutee.errors import TuteeError, cause
from tutee.options import RIVALS, Options

FORMAT = 1
MAX_BYTES, MAX_DEPTH = 1 << 20, 20
PYTHON_OBJECT = "<Python object: "
PLACES = (
    "teacher",
    "student",
    "data",
    "unlabelled",
    "eval_data",
    "validation_data",
    "out",
    "cache_dir",
    "feature_extractor",
)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Every value is read as text and typed by its option, so the labels `no` and `007` stay as written."""
    path = Path(path).expanduser()
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise TuteeError(f"{path} is over 1 MB, so it is no file of options. Give data as --data.")
    text = files.read_text(path)
    try:
        _refuse_bombs(text, path)
        values, tree = yaml.load(text, yaml.BaseLoader), yaml.compose(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise TuteeError(f"{path} is not valid YAML ({cause(error)}).") from None
    if tree is None or not isinstance(values, dict):
        raise TuteeError(f"{path} must hold options, one a line, such as `teacher: NAME`.")
    names = [key.value.replace("-", "_") for key, _ in tree.value]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise TuteeError(f"{path} gives {twice} twice. Remove one.")
    pairs = zip(names, values.values(), strict=True)
    files.refuse_newer(values.get("format"), FORMAT, path)
    return migrated({name: value for name, value in pairs if value not in ("", "~", "null") and name != "format"})


def _refuse_bombs(text: str, path: Path) -> None:
    """An alias of a list of aliases can stand for billions of values."""
    depth, scalars = 0, set()
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if isinstance(event, yaml.ScalarEvent):
            scalars.add(event.anchor)
        if depth > MAX_DEPTH or (isinstance(event, yaml.AliasEvent) and event.anchor not in scalars and depth > 1):
            raise TuteeError(
                f"{path} nests more than {MAX_DEPTH} levels, or an alias of a list in a list. Write it plainly."
            )


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Only 0.1.0 wrote `student_layers` among the resolved options, and it meant the first layers."""
    count = str(values.get("student_layers"))
    if values.keys() >= {"task", "mixtures", "warmup", "precision", "teacher_precision"} and count.isdigit():
        values = {name: value for name, value in values.items() if name != "student_layers"}
        return values | {"kept_layers": list(range(min(int(count), 10_000)))}
    return values


def merged(path: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """A file's options under those given, which also displace their rivals: `epochs` displaces `steps`."""
    values = read(path) if path else {}
    given = {name: value for name, value in given.items() if value is not None and name != "format"}
    for rivals in RIVALS:
        if given.keys() & rivals:
            values = {name: value for name, value in values.items() if name not in rivals}
    if "base_url" in values.keys() - given.keys():
        from tutee.workflows.buying import refuse_unnamed_host

        refuse_unnamed_host((values | given).get("teacher"), values["base_url"], path)
    for name, value in values.items():
        if name not in given and PYTHON_OBJECT in str(value):
            raise TuteeError(
                f"In {path}, {name} was an object in Python. Give it again: tutee.train(path, {name}=...)."
            )
    return values | given


def plain(options: Options, names: Iterable[str]) -> dict[str, Any]:
    """Options as YAML can hold them. Paths are absolute, so the run repeats from any folder."""

    def convert(value: Any, is_place: bool) -> Any:
        if isinstance(value, str | os.PathLike):
            path = Path(value).expanduser()
            return str(path.absolute()) if is_place and (isinstance(value, Path) or path.exists()) else str(value)
        if value is None or isinstance(value, int | float):
            return value
        return f"{PYTHON_OBJECT}{getattr(value, '__name__', type(value).__name__)}>"

    values = {}
    for name in names:
        value = getattr(options, name)
        if isinstance(value, list) and (name == "teacher" or name not in PLACES):
            values[name] = [convert(part, name in PLACES) for part in value]
        elif value is not None:
            values[name] = value if name == "class_weight" else convert(value, name in PLACES)
    return values


def write(folder: Path, values: Mapping[str, Any]) -> None:
    text = yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, width=1000)
    (folder / "run.yaml").write_text(text, encoding="utf-8")
