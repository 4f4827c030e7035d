"""`tutee train` for encoders: rows -> student -> teacher's outputs -> fit -> measure -> save."""

import time

from tutee import progress
from tutee.options import TrainOptions
from tutee.report import Report
from tutee.workflows import resume
from tutee.workflows.delivery import deliver, rehearse, teach
from tutee.workflows.encoders.measure import measure
from tutee.workflows.encoders.planning import EncoderPlan, weigh
from tutee.workflows.opening import Named
from tutee.workflows.output import Output
from tutee.workflows.result import Result
from tutee.workflows.run_report import training_figures


def train(options: TrainOptions, task: str, teacher: Named, output: Output | None, began: float) -> Result:
    plan = EncoderPlan(options, task, teacher)
    scene, loaded = plan.scene, time.perf_counter()
    measured, earlier_weighing = resume.recall(output, plan)
    plan.settle(measured)
    rehearse(output, plan.student)

    lesson = plan.lesson()
    weighing = earlier_weighing or weigh(lesson)
    if weighing["reason"]:
        progress.say(weighing["reason"])
    resolved = lesson.options.replace(teacher_weight=weighing["weight"])
    recipe = resume.begin(output, plan, resolved, weighing, fresh=not earlier_weighing)

    trained = teach(lesson, weighing["weight"], output, recipe)
    seconds = {"teacher": scene.teacher_seconds, "train": time.perf_counter() - loaded - scene.teacher_seconds}

    rows, models = lesson.split.eval, {role: own.model for role, own in trained.items()}
    each = {model: lesson.logits(model, rows) for model in models.values()}
    outputs = {"teacher": lesson.teacher_outputs[scene.job.answers_of(rows)]} | {r: each[m] for r, m in models.items()}
    figures = measure(scene, rows, outputs, {"teacher": scene.teacher, **models})
    figures = training_figures(figures, lesson, trained, weighing, plan.cut, plan.truncated)
    figures |= {
        "teacher_rows_computed": plan.rows_computed,
        "seconds": seconds | {"total": time.perf_counter() - began},
    }
    return deliver(output, models["student"], recipe, Report.with_verdict(figures))
