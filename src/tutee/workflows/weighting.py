"""How much the teacher counts: by what it proves on the user's labels, never on the evaluation rows.

The choice is made in pulls: how many times harder the teacher's term draws on the student than the labels do.
The nominal weight follows from the measured gradients, so another temperature or loss keeps the balance.
"""

import math
from typing import Any

import numpy as np
import torch

from tutee import progress
from tutee.errors import counted
from tutee.losses import balanced_weight, pull_ratio
from tutee.metrics import held_out_errors, predictions
from tutee.teachers.check import Check, check_teacher
from tutee.workflows.defaults import is_small
from tutee.workflows.lesson import Lesson

PULLS = (0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, math.inf)
FIRST_TRIED, TRUSTED = (0, 0.1, 1, 10), 10
BALANCE_ROWS = 4096


def neutral_sample(lesson: Lesson) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Logits of a student that knows nothing, the teacher's, and labels, for measuring gradients."""
    targets, train = lesson.targets(1), lesson.split.train
    rows = torch.from_numpy(np.random.default_rng(0).permutation(train)[:BALANCE_ROWS])
    teacher = targets.teacher_logits[rows]
    student = torch.randn(teacher.shape, generator=torch.Generator().manual_seed(0))
    return targets.shaped(student), targets.shaped(teacher), targets.labels[rows]


def weight_for(lesson: Lesson, pull: float) -> float:
    assert lesson.options.temperature
    ratio = pull_ratio(*neutral_sample(lesson), temperature=lesson.options.temperature, loss=lesson.loss)
    weight = balanced_weight(pull, ratio)
    return float(f"{weight:.3g}") if weight < 0.5 else round(1 - float(f"{1 - weight:.3g}"), 9)


def choose_weight(lesson: Lesson, classes: list[str]) -> dict[str, Any]:
    """The weight, with the evidence and the reason, as the report gives them."""
    split, given = lesson.split, lesson.options.teacher_weight
    unseen = lesson.with_labels(split.validation) if lesson.options.validation_data is not None else []
    rows = unseen if len(unseen) else lesson.with_labels(np.concatenate([split.train, split.validation]))
    answers = predictions(lesson.teacher_logits[rows], lesson.multi_label)
    check = check_teacher(lesson.labels[rows], answers, len(classes))
    trials: dict[float, dict[str, Any]] = {}
    pull: float | None = None
    if not len(lesson.with_labels(split.train)):
        weight, why = 1.0, "With no labels to train on, the student learns from the teacher alone."
    elif given != "auto":
        weight, why = given, f"The teacher's weight is {given:g}, as given."
    else:
        if check.finding == "chance" or (check.finding == "permuted" and not check.above_chance):
            pull = 0
        elif check.finding in ("agrees", "unchecked"):
            pull = TRUSTED
        else:
            pull, trials = _search(lesson)
        weight = weight_for(lesson, pull)
        how = f"Short trials on {counted(trials[0]['rows'], 'held-out label')} chose" if trials else "It gets"
        meaning = {
            0: ": the student learns from the labels alone",
            1: ": the labels add nothing to the teacher",
        }
        why = f"{how} the weight {weight:g}{meaning.get(weight, '')}."  # type: ignore[call-overload]
    verified = bool(len(unseen)) and check.finding != "unchecked"
    return {
        "weight": weight,
        "pull": None if pull == math.inf else pull,
        "finding": check.finding,
        "verified": verified,
        "rows": check.rows,
        "agreement": check.agreement,
        "chance": check.chance,
        "confused": {classes[said]: classes[meant] for said, meant in (check.confused or {}).items()},
        "trials": [trials[pull] for pull in sorted(trials)],
        "reason": " ".join(filter(None, (_finding(check, classes, verified), why))),
    }


def _finding(check: Check, classes: list[str], verified: bool) -> str:
    if check.finding == "unchecked":
        return f"{counted(check.rows, 'label')} cannot test the teacher." if check.rows else ""
    agrees = f"agrees with {check.agreement:.1%} of your {check.rows:,} {'validation ' * verified}labels"
    if check.finding == "chance":
        return f"The teacher is at chance level: it {agrees}, and guessing would give {check.chance:.1%}."
    if check.confused:
        swaps = [f"{classes[said]} for {classes[meant]}" for said, meant in check.confused.items()]
        return (
            f"The teacher's classes look permuted: it {agrees}, and mostly says {', '.join(swaps[:4])}"
            f"{' and so on' * (len(swaps) > 4)}. Check the order of its classes and of your label ids."
        )
    if verified:
        return (
            f"The teacher is verified: it {agrees}."
            if check.finding == "agrees"
            else f"The teacher {agrees}."
        )
    return (
        f"The teacher {agrees}, though it may have trained on them; rows in --validation-data would test it."
    )


def _search(lesson: Lesson) -> tuple[float, dict[float, dict[str, Any]]]:
    """Try pulls a decade apart, then the best one's neighbours."""
    assert lesson.options.steps
    small = is_small(lesson.student)
    parts = lesson.held_out_parts(folds=5 if small else 3, enough_rows=1000 if small else 100)
    if not parts:
        return TRUSTED, {}
    steps = min(lesson.options.steps, max(lesson.options.steps // 8, 500 if small else 100))
    held = np.concatenate(parts)
    truth, weights = lesson.labels[held], lesson.error_weights(held)
    errors: dict[float, np.ndarray] = {}
    trials: dict[float, dict[str, Any]] = {}

    def trial(pull: float) -> None:
        weight, logits = weight_for(lesson, pull), []
        progress.say(f"Trying the teacher's weight {weight:g}.")
        for part in parts:
            rows = lesson.with_mixtures(lesson.splitter.apart_from(lesson.split.train, part))
            model = lesson.train(rows, weight, steps=steps, label="Trial").model
            logits.append(lesson.logits(model, part, lesson.options.precision))
        errors[pull] = held_out_errors(truth, np.concatenate(logits), weights)
        score = lesson.metric(truth, predictions(np.concatenate(logits), lesson.multi_label))
        trials[pull] = {
            "weight": weight,
            "score": score,
            "brier": float(errors[pull] @ weights),
            "rows": len(held),
        }

    def best() -> float:
        return min(trials, key=lambda pull: trials[pull]["brier"])

    for pull in FIRST_TRIED:
        trial(pull)
    place = PULLS.index(best())
    for pull in PULLS[max(0, place - 1) : place + 2]:
        if pull not in trials:
            trial(pull)
    # The best of several noisy trials flatters the teacher, so it must beat the labels alone by a standard error.
    gains = errors[0] - errors[best()]
    gain = gains @ weights
    return best() if gain > math.sqrt(np.square((gains - gain) * weights).sum()) else 0, trials
