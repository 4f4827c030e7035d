"""`tutee train` for language models: rows -> student -> teacher's answers and targets -> fit -> measure -> save."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from tutee import processes, progress
from tutee.options import TrainOptions
from tutee.report import Estimate, Report
from tutee.tallies import difference
from tutee.workflows import resume, run_file
from tutee.workflows.delivery import save_papers
from tutee.workflows.language import saving
from tutee.workflows.language.imitation import ImitationPlan
from tutee.workflows.language.lesson import Lesson, Trained
from tutee.workflows.language.measure import likelihoods, measure
from tutee.workflows.language.planning import LanguagePlan
from tutee.workflows.language.serving import ServingPlan
from tutee.workflows.opening import Named
from tutee.workflows.output import Output
from tutee.workflows.planning import open_student
from tutee.workflows.result import Result


def train(options: TrainOptions, kind: str, teacher: Named, output: Output | None, began: float) -> Result | Estimate:
    planning = (
        LanguagePlan if not teacher.is_api else ServingPlan if teacher.found.provider == "vllm" else ImitationPlan
    )
    plan = planning(options, kind, teacher, open_student(options), output.ledger if output else None)
    if options.dry_run and isinstance(plan, ImitationPlan):
        return plan.estimate()
    scene, loaded = plan.scene, time.perf_counter()
    measured, earlier_weighing = resume.recall(output, plan)
    plan.settle(measured)
    finished = partial(
        saving.finished,
        dialect=scene.corpus.student,
        has_prompts=scene.has_prompts,
        max_new_tokens=scene.decoding.max_new_tokens,
    )
    if output:
        names = ["run.yaml", "README.md", *Report.FILES, *saving.WEIGHT_FILES]
        output.rehearse(lambda folder: saving.save(folder, *finished(plan.student), weights=False), names)

    earlier_weighing = resume.if_bought_alike(earlier_weighing, bought := plan.buy())
    weighing = earlier_weighing or plan.weigh() | resume.mark(bought)
    if weighing["reason"]:
        progress.say(weighing["reason"])
    lesson = plan.lesson(weighing["weight"])
    resolved = lesson.options.replace(teacher_weight=weighing["weight"])
    recipe = resume.begin(output, plan, resolved, weighing, fresh=not earlier_weighing)

    usage = saving.usage(scene.kind, scene.has_prompts, bool(options.instruction))
    work = output.work if output else None
    trained = {"student": lesson.train_student(work and work / "student.pt")}
    if lesson.untrained:
        if output:
            own = trained["student"]
            output.publish(partial(_save, (*finished(own.model), own.adapters), recipe, None, usage), finished=False)
            progress.say(f"The student is saved in {output.folder}. Now the control, which --no-control skips.")
        trained["control"] = lesson.train_control(work and work / "control.pt")
        if weighing["rows"] and _control_is_better(lesson, trained):
            trained |= {"student": trained["control"], "distilled": trained["student"]}
    elif not weighing["weight"] and not plan.from_teacher:
        trained["control"] = trained["student"]
    seconds = {"teacher": plan.teacher.seconds, "train": time.perf_counter() - loaded - plan.teacher.seconds}

    figures = _figures(plan, lesson, trained, weighing)
    report = Report.with_verdict({**figures, "seconds": {**seconds, "total": time.perf_counter() - began}})
    (model, tokenizer), adapters = finished(trained["student"].model), trained["student"].adapters
    write = partial(_save, (model, tokenizer, adapters), recipe, report, usage)
    if output:
        output.publish(write, finished=True)
    return Result(adapters or model, report, tokenizer, recipe, write=write)


def _save(parts: tuple[Any, Any, Any], recipe: dict[str, Any], report: Report | None, usage: str, folder: Path) -> None:
    """`parts` are the model, its tokenizer and its adapters."""
    saving.save(folder, *parts)
    (folder / "README.md").unlink(missing_ok=True)  # peft writes one of its own
    save_papers(folder, recipe, report, usage)


def _control_is_better(lesson: Lesson, trained: dict[str, Trained]) -> bool:
    if not len(rows := lesson.own.validation):
        return False
    tallies = likelihoods(lesson.scene, rows, {role: own.model for role, own in trained.items()})
    return processes.agreed(
        difference(*(tallies[role]["perplexity"] for role in ("student", "control")))["interval"][0] > 0
    )


def _figures(
    plan: LanguagePlan, lesson: Lesson, trained: dict[str, Trained], weighing: dict[str, Any]
) -> dict[str, Any]:
    options, split = lesson.options, plan.split
    models = {role: own.model for role, own in trained.items()}
    report = measure(plan.scene, split.eval, models, str(options.metric), options.generations)
    sizes = {"train": len(split.train), "labelled": len(lesson.own.train), "validation": len(split.validation)}
    return report | {
        "method": plan.method(weighing["weight"]),
        "delivered": "control" if trained["student"] is trained.get("control") else "student",
        "cut": plan.origin == "cut",
        "teacher_weight": weighing["weight"],
        "teacher_check": weighing,
        "temperature": options.temperature,
        "loss": run_file.plain(options, ["loss"])["loss"],
        "training": {role: own.history.figures() for role, own in trained.items()},
        "rows": {**sizes, **report["rows"], "overlapping": split.overlapping},
        "held_out": options.eval_data is None,
    }
