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
from tutee.metrics import correct, held_out_errors, predictions, within_noise
from tutee.teachers.check import Check, check_teacher
from tutee.workflows.defaults import MIN_SMALL_STEPS, MIN_STEPS, SMALL_MODEL_STEPS, is_small
from tutee.workflows.lesson import Lesson

PULLS = (0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, math.inf)
TRUSTED = 10
BALANCE_ROWS = 4096
NEGLIGIBLE = 0.05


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


def choose_weight(lesson: Lesson, classes: list[str], given: set[str]) -> dict[str, Any]:
    """The weight, the evidence and the reason, as the report gives them, and any `changes` to other options.

    `given` names the options that the user set, which are never changed.
    """
    split, fixed = lesson.split, lesson.options.teacher_weight
    unseen = (
        lesson.with_labels(split.validation) if lesson.options.validation_data is not None else split.validation[:0]
    )
    rows = unseen if len(unseen) else lesson.with_labels(np.concatenate([split.train, split.validation]))
    rows = lesson.answered(rows)
    answers = predictions(lesson.teacher_logits[rows], lesson.multi_label)
    check = check_teacher(lesson.labels[rows], answers, len(classes))
    trials: dict[float, dict[str, Any]] = {}
    changes: dict[str, int] = {}
    pull: float | None = None
    if not len(lesson.with_labels(split.train)):
        weight, why = 1.0, "With no labels to train on, the student learns from the teacher alone."
    elif fixed != "auto":
        weight, why = fixed, f"The teacher's weight is {fixed:g}, as given."
    else:
        if check.finding == "chance" or (check.finding == "permuted" and not check.above_chance):
            pull = 0
        elif check.finding in ("agrees", "unchecked"):
            pull = TRUSTED
        else:
            pull, trials, changes = _by_trials(lesson, given)
        weight = weight_for(lesson, pull)
        how = f"Short trials on {counted(trials[0]['rows'], 'held-out label')} chose" if trials else "It gets"
        meaning = {0: ": the student learns from the labels alone", 1: ": the labels add nothing to the teacher"}
        why = f"{how} the weight {weight:g}{meaning.get(weight, '')}."  # type: ignore[call-overload]
        if pull and (blind := _share_without_labels(lesson)) > NEGLIGIBLE:
            why += f" It puts {blind:.0%} of the rows in classes that have no label, where it cannot be checked."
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
        "changes": changes,
        "reason": " ".join(filter(None, (_finding(check, classes, verified), why))),
    }


def _finding(check: Check, classes: list[str], verified: bool) -> str:
    if check.finding == "unchecked":
        return (
            f"Your {counted(check.rows, 'label')} cannot test the teacher: too few, or of one class."
            if check.rows
            else ""
        )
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
        return f"The teacher is verified: it {agrees}." if check.finding == "agrees" else f"The teacher {agrees}."
    return f"The teacher {agrees}, though it may have trained on them; rows in --validation-data would test it."


def _share_without_labels(lesson: Lesson) -> float:
    """The share of training rows that the teacher puts in a class of which there is no label."""
    train = lesson.split.train
    answers = predictions(lesson.teacher_logits[train], lesson.multi_label)
    known = lesson.labels[lesson.with_labels(train)]
    return float(np.mean(answers[:, ~known.any(0)].any(1) if lesson.multi_label else ~np.isin(answers, known)))


def _by_trials(lesson: Lesson, given: set[str]) -> tuple[float, dict[float, dict[str, Any]], dict[str, int]]:
    length_given = bool(given & {"steps", "epochs"})
    search = _Search(lesson, length_given)
    if not search.parts:
        return TRUSTED, {}, {}
    pull, teacher_leads = search.run()
    changes = {}
    # A student can beat a poor teacher only while it does not copy it closely. More steps and more mixtures
    # undo that, so unless validation labels will stop it in time, it gets what the winning trial had.
    if pull and not teacher_leads:
        if lesson.options.mixtures and "mixtures" not in given:
            changes["mixtures"] = 0
        if not length_given and not len(lesson.with_labels(lesson.split.validation)):
            changes["steps"] = search.steps
    return pull, search.trials, changes


class _Search:
    """Short trainings at several pulls, judged on labelled rows that they did not see."""

    def __init__(self, lesson: Lesson, length_given: bool) -> None:
        assert lesson.options.steps
        self.lesson, small, full = lesson, is_small(lesson.student), lesson.options.steps
        parts = lesson.held_out_parts(folds=5 if small else 3, enough_rows=1000 if small else 100)
        self.parts = [part for part in map(lesson.answered, parts) if len(part)]
        self.held = np.concatenate([lesson.split.train[:0], *self.parts])
        least = (SMALL_MODEL_STEPS if length_given else MIN_SMALL_STEPS) if small else MIN_STEPS
        self.steps = min(full, max(full // 8, least))
        self.trials: dict[float, dict[str, Any]] = {}
        self._logits: dict[float, np.ndarray] = {}
        self._errors: dict[float, np.ndarray] = {}

    def _score(self, logits: np.ndarray) -> float:
        return self.lesson.metric(self.lesson.labels[self.held], predictions(logits, self.lesson.multi_label))

    def _try(self, *pulls: float) -> None:
        lesson, weights = self.lesson, self.lesson.error_weights(self.held)
        for pull in (pull for pull in pulls if pull not in self.trials):
            weight, parts = weight_for(lesson, pull), []
            progress.say(f"Trying the teacher's weight {weight:g}.")
            for part in self.parts:
                rows = lesson.splitter.apart_from(lesson.split.train, part)
                model = lesson.train(rows, weight, steps=self.steps, label="Trial").model
                parts.append(lesson.logits(model, part, lesson.options.precision))
            logits = self._logits[pull] = np.concatenate(parts)
            self._errors[pull] = held_out_errors(lesson.labels[self.held], logits, weights)
            brier = float(self._errors[pull] @ weights)
            self.trials[pull] = {"weight": weight, "score": self._score(logits), "brier": brier, "rows": len(logits)}

    def _best(self) -> float:
        return min(self.trials, key=lambda pull: self.trials[pull]["brier"])

    def _teacher_leads(self) -> bool:
        """The teacher is at least as good as the best student that the trials made."""
        return self._score(self.lesson.teacher_logits[self.held]) >= self.trials[self._best()]["score"]

    def run(self) -> tuple[float, bool]:
        """The pull, and whether the teacher leads.

        Of the pulls that the trials cannot tell from the best, it is the largest if the teacher leads, and else the
        smallest. It is 0 only if the labels alone did best.
        """
        self._try(0, TRUSTED)
        # Held-out labels say nothing of classes that have none, where the labels alone are always wrong.
        lesson, blind = self.lesson, _share_without_labels(self.lesson)
        teacher, alone = (
            correct(lesson.labels[self.held], predictions(logits, lesson.multi_label)).mean()
            for logits in (lesson.teacher_logits[self.held], self._logits[0])
        )
        if blind > NEGLIGIBLE and teacher >= (1 - blind) * alone:
            return TRUSTED, True
        if not (self._teacher_leads() and self._best() == TRUSTED):
            self._try(0.1, 1)
        place = PULLS.index(self._best())
        self._try(*PULLS[max(0, place - 1) : place + 2])
        weights, best = self.lesson.error_weights(self.held), self._errors[self._best()]
        close = [pull for pull, errors in self._errors.items() if within_noise(errors - best, weights)]
        if self._teacher_leads():
            return max(close), True
        return self._best() and min(pull for pull in close if pull), False
