"""The figures of an encoder's report, from each model's outputs on the evaluation rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tutee.errors import TuteeError
from tutee.models.latency import median_ms
from tutee.report.figures import AGREEMENTS
from tutee.tallies import Tally, difference
from tutee.tasks.network import Network
from tutee.workflows.encoders.job import Job
from tutee.workflows.encoders.scene import EncoderScene
from tutee.workflows.measure import EXAMPLES, compared


def headline(job: Job, tallies: Mapping[str, Tally], wanted: Any) -> str:
    if not tallies:
        raise TuteeError("No row has a label, so there is nothing to score. Give --label-column or --teacher.")
    if wanted and wanted not in tallies:
        raise TuteeError(f"The evaluation rows give no {wanted}. They give: {', '.join(tallies)}.")
    return wanted or next(name for name in job.metrics if name in tallies)


def measure(
    scene: EncoderScene, rows: np.ndarray, outputs: Mapping[str, np.ndarray], models: Mapping[str, Network]
) -> dict[str, Any]:
    """`outputs` and `models` are by role: student, and any of teacher, control and distilled."""
    job = scene.job
    tallies = {role: job.tallies(rows, own) for role, own in outputs.items()}
    metric = headline(job, tallies["student"], getattr(scene.options, "metric", None))
    row, timed = job.inputs.take(rows).typical(), [role for role in ("student", "teacher") if role in models]
    times = dict(zip(timed, median_ms([models[role].single_call(row) for role in timed]), strict=True))

    def figures(role: str) -> dict[str, Any]:
        shown = {name: tally for name, tally in tallies[role].items() if role != "teacher" or name not in AGREEMENTS}
        scores, intervals = (
            {name: own.score for name, own in shown.items()},
            {name: own.interval() for name, own in shown.items()},
        )
        return {
            "name": models[role].name,
            **dict(zip(("parameters", "bytes"), models[role].size(), strict=True)),
            "latency_ms": times.get(role, times["student"]),
            "score": scores.get(metric, 1.0),
            "interval": intervals.get(metric, [1.0, 1.0]),
            "scores": scores,
            "intervals": intervals,
        }

    return {
        "task": scene.task,
        "metric": metric,
        "reference": "teacher" if metric in AGREEMENTS else "labels",
        "models": {"teacher": None, "student": None, "control": None} | {role: figures(role) for role in outputs},
        "differences": {
            name: difference(tallies[a][metric], tallies[b][metric])
            for name, (a, b) in compared(outputs).items()
            if metric not in AGREEMENTS and outputs[a] is not outputs[b]
        },
        "disagreements": _disagreements(job, rows, outputs) if "teacher" in outputs else [],
        "indexed": len(getattr(job, "indexed", ())),
        "rows": {"eval": len(rows), "scored": len(tallies["student"][metric].rows), "skipped": job.skipped},
        "teacher_rows_computed": scene.cached.computed if scene.cached else 0,
        "device": str(scene.device),
        "notes": job.notes,
    }


def _disagreements(job: Job, rows: np.ndarray, outputs: Mapping[str, np.ndarray]) -> list[Any]:
    """The rows whose outputs differ most, where the answers do too."""
    cuts = job.words.sizes[rows].cumsum()[:-1] if job.words else len(rows)
    parts = {role: np.split(outputs[role], cuts) for role in ("teacher", "student")}
    gaps = [job.gap(own, theirs) for own, theirs in zip(parts["student"], parts["teacher"], strict=True)]
    found = []
    for at in np.argsort(gaps)[::-1][: 3 * EXAMPLES]:
        answers = {role: job.describe(rows[at], own[at]) for role, own in parts.items()}
        if answers["teacher"] != answers["student"]:
            found.append({"place": job.place(rows[at]), "text": job.inputs.show(rows[at]), **answers})
    return found[:EXAMPLES]
