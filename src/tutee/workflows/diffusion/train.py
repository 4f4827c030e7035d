"""`tutee train` for diffusion models: data or own samples -> halve the steps, stage by stage -> measure -> save."""

import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

from tutee import files, processes
from tutee.options import TrainOptions
from tutee.report import Report
from tutee.report.diffusion import save_grid
from tutee.tasks.diffusion import Diffusion
from tutee.workflows import resume
from tutee.workflows.delivery import save_papers
from tutee.workflows.diffusion.measure import Comparison
from tutee.workflows.diffusion.opening import hushed
from tutee.workflows.diffusion.planning import DiffusionPlan
from tutee.workflows.opening import Named
from tutee.workflows.output import Output
from tutee.workflows.result import Result

GRID = "samples.png"


def train(options: TrainOptions, teacher: Named, output: Output | None, began: float) -> Result:
    with hushed():
        return _train(DiffusionPlan(options, teacher), output, began)


def _train(plan: DiffusionPlan, output: Output | None, began: float) -> Result:
    model, loaded = plan.model, time.perf_counter()
    measured, resumed = resume.recall(output, plan)
    plan.settle(measured)
    comparison, kept, measuring = Comparison(plan), {}, 0.0
    if output:
        output.refuse_foreign_within("stages")
        output.rehearse(model.rehearse, ["run.yaml", "README.md", GRID, *Report.FILES])
    recipe = resume.begin(output, plan, plan.options, {"weight": 1.0}, fresh=not resumed)
    for stage in plan.stages(output.work if output else None):
        trained, drawing = time.perf_counter(), plan.cache.seconds
        comparison.note(stage)
        measuring += time.perf_counter() - trained - (plan.cache.seconds - drawing)
        if not output:
            kept[stage.steps] = stage.student.network
        elif stage.steps > plan.sampling_steps:
            with files.writing(output.folder):
                processes.once(model.save)(
                    output.work / f"stages/{stage.steps}", stage.student.network, stage.steps, last=False
                )
    seconds = {"teacher": plan.cache.seconds, "train": time.perf_counter() - loaded - plan.cache.seconds - measuring}
    report = Report.with_verdict(
        comparison.report(stage) | {"seconds": seconds | {"total": time.perf_counter() - began}}
    )

    write = partial(_save, model, kept | {stage.steps: stage.student.network}, recipe, report)

    def with_stages(folder: Path) -> None:
        write(folder)
        if output and (output.work / "stages").is_dir():
            shutil.copytree(output.work / "stages", folder / "stages", copy_function=shutil.move)

    if output:
        output.publish(with_stages, finished=True)
    stages = {steps: model.whole(network, steps) for steps, network in kept.items()}
    student = model.whole(stage.student.network, stage.steps)
    return Result(
        student, report, None, recipe, scheduler=model.schedule.scheduler(stage.steps), stages=stages, write=write
    )


def _save(model: Diffusion, networks: dict[int, Any], recipe: dict[str, Any], report: Report, folder: Path) -> None:
    """`networks` are the students by their steps."""
    last = min(networks)
    with hushed():
        for steps, network in networks.items():
            model.save(folder if steps == last else folder / f"stages/{steps}", network, steps, steps == last)
    save_grid(report, folder / GRID)
    save_papers(folder, recipe, report, model.usage(last))
