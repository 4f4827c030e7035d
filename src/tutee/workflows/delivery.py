"""The student and the control of a run trained, and the better one saved."""

from functools import partial
from pathlib import Path
from typing import Any

from tutee import progress
from tutee.report import Report, model_card
from tutee.tasks.network import Network
from tutee.workflows import run_file
from tutee.workflows.control import train_control
from tutee.workflows.output import Output
from tutee.workflows.result import Result
from tutee.workflows.teaching import Teaching, Trained


def rehearse(output: Output | None, student: Network) -> None:
    if output:
        output.rehearse(student.save, ["run.yaml", "README.md", *Report.FILES])


def teach(lesson: Teaching, weight: float, output: Output | None, recipe: dict[str, Any]) -> dict[str, Trained]:
    """The trained models by role. `student` is the one to deliver."""
    work = output.work if output else None
    if weight == 0:
        return dict.fromkeys(("student", "control"), train_control(lesson, work))
    rows = lesson.transfer_rows
    student = lesson.train(rows, weight, judge=lesson.judge(weight), checkpoint=work and work / "student.pt")
    if not lesson.options.control or len(lesson.with_labels(rows)) < 2:
        return {"student": student}
    if output:
        output.publish(partial(_save, student=student.model, recipe=recipe), finished=False)
        progress.say(f"The student is saved in {output.folder}. Now the control, which --no-control skips.")
    control, held = train_control(lesson, work), lesson.with_labels(lesson.split.validation)
    if len(held) and lesson.clearly_better(control.model, student.model, held):
        return {"student": control, "control": control, "distilled": student}
    return {"student": student, "control": control}


def deliver(output: Output | None, student: Network, recipe: dict[str, Any], report: Report) -> Result:
    student.plain = False
    write = partial(_save, student=student, recipe=recipe, report=report)
    if output:
        output.publish(write, finished=True)
    reader = getattr(student, "tokenizer", None) or getattr(student, "processor", None)
    return Result(student.whole(), report, reader, recipe, student, write=write)


def _save(folder: Path, student: Network, recipe: dict[str, Any], report: Report | None = None) -> None:
    student.save(folder)
    save_papers(folder, recipe, report, student.usage())


def save_papers(folder: Path, recipe: dict[str, Any], report: Report | None, usage: str) -> None:
    """What stands beside any student."""
    run_file.write(folder, recipe)
    if report:
        report.save(folder)
        (folder / "README.md").write_text(model_card(report, usage), encoding="utf-8")
