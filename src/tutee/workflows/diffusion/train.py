"""`tutee train` for diffusion models: data or own samples -> halve the steps, stage by stage -> measure -> save."""

import shutil
import time
from pathlib import Path

from tutee import files, processes
from tutee.options import TrainOptions
from tutee.report import Report, model_card
from tutee.report.diffusion import save_grid
from tutee.workflows import resume, run_file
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

    def save(folder: Path) -> None:
        assert output
        model.save(folder, stage.student.network, stage.steps, last=True)
        if (output.work / "stages").is_dir():
            shutil.copytree(output.work / "stages", folder / "stages", copy_function=shutil.move)
        run_file.write(folder, recipe)
        report.save(folder)
        save_grid(report, folder / GRID)
        (folder / "README.md").write_text(model_card(report, model.usage(stage.steps)), encoding="utf-8")

    if output:
        output.publish(save, finished=True)
    stages = {steps: model.whole(network, steps) for steps, network in kept.items()}
    student = model.whole(stage.student.network, stage.steps)
    return Result(student, report, None, recipe, scheduler=model.schedule.scheduler(stage.steps), stages=stages)
