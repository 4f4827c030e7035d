"""Whether an unfinished run in the output folder is this run."""

from functools import partial
from typing import Any, Protocol

from tutee import processes, tracking
from tutee.errors import TuteeError, flag, listed
from tutee.options import TrainOptions
from tutee.workflows import run_file
from tutee.workflows.output import Output

MEASURED = (
    *("kept_layers", "student_width", "student_units"),
    *("teacher_cache", "teacher_precision", "precision", "optimizer"),
)
"""Options that the machine helps to decide, and that a resumed run therefore takes over."""
BY_CONTENT = ("teacher", "data", "unlabelled", "eval_data", "validation_data")


class Plan(Protocol):
    asked: TrainOptions
    cases: set[str]

    @property
    def identity(self) -> dict[str, str | None]: ...


def _deciding(options: TrainOptions) -> dict[str, Any]:
    """The options that change the result, less those compared by content."""
    names = [name for name in TrainOptions.model_fields if options.trait(name, "changes_result")]
    return run_file.plain(options, [name for name in names if name not in BY_CONTENT])


def begin(
    output: Output | None, plan: Plan, resolved: TrainOptions, weighing: dict[str, Any], fresh: bool
) -> dict[str, Any]:
    """The content of run.yaml. A `fresh` run also writes down all that a resumed one must take over."""
    if processes.count() > 1:  # each has a GPU of its own
        resolved = resolved.replace(device=resolved.device.partition(":")[0])
    if resolved.teacher_weight == 0:
        resolved = resolved.replace(features=None, feature_weight=None)
    recipe = {"format": run_file.FORMAT} | run_file.plain(resolved, resolved.applicable(plan.cases))
    recipe = {name: value for name, value in recipe.items() if name not in ("overwrite", "quiet", "dry_run", "track")}
    if output and fresh:
        options = {"asked": _deciding(plan.asked), "resolved": _deciding(resolved)}
        output.remember({**options, "identity": plan.identity, "weighing": weighing})
        if not output.finished:
            output.publish(partial(run_file.write, values=recipe), finished=False)
    tracking.start(recipe)
    return recipe


def mark(bought: str | None) -> dict[str, str]:
    """For the weighing that a run remembers: which rows an API answered."""
    return {"bought": bought} if bought else {}


def if_bought_alike(weighing: dict[str, Any] | None, bought: str | None) -> dict[str, Any] | None:
    """A larger budget buys more rows, and training then begins again."""
    return weighing if weighing and weighing.get("bought") == bought else None


def recall(output: Output | None, plan: Plan) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The measured options and the weighing of the run to resume; neither if this one starts afresh."""
    earlier = output.unfinished_run() if output else {}
    if not output or not earlier:
        return {}, None
    earlier["resolved"] = run_file.migrated(earlier["resolved"])
    asked, before = _deciding(plan.asked), earlier["asked"]
    changed = [f"{flag(n)} {before.get(n, 'left out')}" for n in asked | before if asked.get(n) != before.get(n)]
    useful = plan.asked.applicable(plan.cases)
    is_its_run_file = all(asked.get(name) == earlier["resolved"].get(name) for name in useful)
    if not changed or is_its_run_file:
        changed = [what for what, own in processes.agreed(plan.identity).items() if own != earlier["identity"][what]]
    if changed and not plan.asked.overwrite:
        raise TuteeError(
            f"{output.folder} holds an unfinished run with {listed(changed)}. "
            "Repeat its command to resume it, or add --overwrite to start afresh."
        )
    if changed:
        return {}, None
    return {name: value for name, value in earlier["resolved"].items() if name in MEASURED}, earlier["weighing"]
