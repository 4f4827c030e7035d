"""Whether an unfinished run in the output folder is this run."""

from typing import Any

from tutee.errors import TuteeError, flag, listed
from tutee.options import TrainOptions
from tutee.workflows import run_file
from tutee.workflows.output import Output
from tutee.workflows.planning import Plan

MEASURED = ("student_layers", "teacher_precision", "precision", "optimizer")
"""Options that the machine helps to decide, and that a resumed run therefore takes over."""
BY_CONTENT = ("teacher", "data", "unlabelled", "eval_data", "validation_data")


def _deciding(options: TrainOptions) -> dict[str, Any]:
    """The options that change the result, less those compared by content."""
    names = [name for name in TrainOptions.model_fields if options.trait(name, "changes_result")]
    return run_file.plain(options, [name for name in names if name not in BY_CONTENT])


def remember(output: Output, plan: Plan, resolved: TrainOptions, weighing: dict[str, Any]) -> None:
    options = {"asked": _deciding(plan.asked), "resolved": _deciding(resolved)}
    output.remember({**options, "identity": plan.identity, "weighing": weighing})


def recall(output: Output | None, plan: Plan) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The measured options and the weighing of the run to resume; neither if this one starts afresh."""
    earlier = output.unfinished_run() if output else {}
    if not output or not earlier:
        return {}, None
    asked, before = _deciding(plan.asked), earlier["asked"]
    changed = [f"{flag(n)} {before.get(n, 'left out')}" for n in asked | before if asked.get(n) != before.get(n)]
    if not changed or asked == earlier["resolved"]:  # the second when its run.yaml is run
        changed = [what for what, own in plan.identity.items() if own != earlier["identity"][what]]
    if changed and not plan.asked.overwrite:
        raise TuteeError(
            f"{output.folder} holds an unfinished run with {listed(changed)}. "
            "Repeat its command to resume it, or add --overwrite to start afresh."
        )
    if changed:
        return {}, None
    return {name: value for name, value in earlier["resolved"].items() if name in MEASURED}, earlier["weighing"]
