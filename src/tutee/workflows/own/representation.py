"""DINO and BYOL: vectors that are learnt without labels, and what labels can be read off them."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tutee import processes
from tutee.data.batching import Sampler
from tutee.data.labels import labelled
from tutee.engine.fit import History, fit
from tutee.engine.optimizers import Recipe
from tutee.errors import TuteeError
from tutee.models.blocks import seeded
from tutee.models.latency import median_ms
from tutee.models.predictor import gather
from tutee.objectives.moving_average import Byol, Dino, Projected
from tutee.options import REPRESENTATION
from tutee.probes import effective_rank, neighbours_right, probe_right, spread
from tutee.tallies import Tally, difference, ratio
from tutee.tasks.network import Encoded, Network
from tutee.workflows.own.planning import OwnPlan

LEAST_LABELS, MOST_ROWS = 20, 10_000
COLLAPSED_SPREAD, COLLAPSED_RANK = 1e-3, 1.5


def learn_representation(plan: OwnPlan, work: Path | None) -> tuple[Network, Callable[[], dict[str, Any]]]:
    """The trained average, and a function that measures it."""
    options, train, student = plan.options, plan.split.train, copy.deepcopy(plan.student)
    assert options.batch_size
    if min(min(options.batch_size, len(train)) // processes.count(), options.micro_batch_size or 4) < 4:
        raise TuteeError(f"{plan.method} tells rows apart within a pass, so it needs 4 or more in each.")
    encoded = student.encode(plan.scene.rows.inputs)
    width = gather(student.encoded_chunks(encoded, train[:2])).shape[1]
    with seeded(options.seed):
        projected = Projected(student, width, student.device, prototypes=plan.method == "dino")
        settings = (
            Sampler(train[:0], train, options.batch_size, options.seed),
            options.momentum,
            options.steps,
            options.seed,
        )
        objective = (Dino if plan.method == "dino" else Byol)(projected, plan.views(encoded), *settings)
    history = fit(
        objective.limit(options.micro_batch_size),
        Recipe.of(options),
        student.arithmetic(options.precision),
        checkpoint_path=work and work / "student.pt",
        checkpoint_seconds=options.checkpoint_seconds,
    )
    return student, partial(_figures, plan, student, encoded, history)


def _figures(plan: OwnPlan, student: Network, encoded: Encoded, history: History) -> dict[str, Any]:
    """The control is the network as it came."""
    split, inputs = plan.split, plan.scene.rows.inputs
    scored = split.eval[labelled(plan.labels[split.eval])]
    probed = len(scored) >= LEAST_LABELS and len(np.unique(plan.labels[scored])) > 1
    rows = scored if probed else split.eval
    rows = rows[np.argsort(plan.scene.rows.keys[rows], kind="stable")[:MOST_ROWS]]
    ms, models, tallies = (
        median_ms([student.single_call(inputs.typical())])[0],
        dict[str, Any](),
        dict[str, dict[str, Tally]](),
    )
    for role, model in {"student": student, "control": plan.student}.items():
        vectors = gather(model.encoded_chunks(encoded, rows))
        probes = {"k-NN": neighbours_right, "linear probe": probe_right} if probed else {}
        tallies[role] = {
            name: ratio(right(vectors, plan.labels[rows]), [1] * len(rows)) for name, right in probes.items()
        }
        scores = {name: own.score for name, own in tallies[role].items()} | {"effective rank": effective_rank(vectors)}
        intervals = {name: own.interval() for name, own in tallies[role].items()}
        score = next(iter(scores.values()))
        models[role] = {"name": model.name, "score": score, "interval": intervals.get("k-NN", [score, score])}
        models[role] |= {"scores": scores, "intervals": intervals, "spread": spread(vectors)}
        models[role] |= {"parameters": model.size()[0], "latency_ms": ms}
    own, before = (models[role] for role in ("student", "control"))
    flat = own["scores"]["effective rank"] < min(COLLAPSED_RANK, before["scores"]["effective rank"])
    return {
        "task": REPRESENTATION,
        "metric": "k-NN" if probed else "effective rank",
        "reference": "labels" if probed else "none",
        "collapsed": bool(own["spread"] < COLLAPSED_SPREAD or flat),
        "models": {"teacher": None, **models},
        "differences": {"distilled_minus_control": difference(*(own["k-NN"] for own in tallies.values()))}
        if probed
        else {},
        "delivered": "student",
        "teacher_weight": 1.0,
        "training": {"student": history.figures()},
        "rows": {"train": len(split.train), "labelled": 0, "eval": len(split.eval), "scored": len(rows)}
        | {"skipped": plan.scene.rows.skipped, "truncated": plan.truncated, "overlapping": split.overlapping},
        "held_out": plan.options.eval_data is None,
    }
