"""The control: the same student on the labelled rows alone, trained as well as it can be."""

import math
from pathlib import Path

import numpy as np

from tutee import tracking
from tutee.engine.fit import Judgement
from tutee.metrics import predictions, within_noise
from tutee.tasks.network import Network
from tutee.workflows.defaults import MIN_SMALL_STEPS, is_small
from tutee.workflows.lesson import Lesson
from tutee.workflows.teaching import Teaching, Trained

VALIDATIONS, PATIENCE = 10, 4
MAX_EPOCHS, MIN_STEPS = 60, 300


def labelled_steps(lesson: Teaching) -> int:
    """The length of a training on the labelled rows alone: the student's, unless that is far more than they need."""
    options, rows = lesson.options, lesson.with_labels(lesson.split.train)
    assert options.steps and options.batch_size
    if options.validation_share == 0:
        return options.steps
    enough = math.ceil(MAX_EPOCHS * len(rows) / options.batch_size)
    return min(options.steps, max(enough, MIN_SMALL_STEPS if is_small(lesson.student) else MIN_STEPS))


def train_control(lesson: Teaching, checkpoints: Path | None = None) -> Trained:
    """With `validation_share=0` the recipe is followed to the letter. Else its rate and its end are chosen."""
    options, rows, small = lesson.options, lesson.with_labels(lesson.split.train), is_small(lesson.student)
    assert options.steps and options.learning_rate

    def checkpoint(number: int) -> Path | None:
        return checkpoints and checkpoints / f"control-{number}.pt"

    if options.validation_share == 0:
        return lesson.train(rows, 0, label="Control", checkpoint=checkpoint(0))
    steps = labelled_steps(lesson)
    # A second learning rate is tried where that costs less than the student did.
    factors = (1, 1 / 3) if small else (1, 3) if 2 * steps <= options.steps else (1,)
    rates = [options.learning_rate * factor for factor in factors]
    if len(lesson.with_labels(lesson.split.validation)):
        tries = (
            lesson.train(
                rows,
                0,
                judge=lesson.judge(0),
                validations=VALIDATIONS,
                patience=PATIENCE,
                steps=steps,
                learning_rate=rate,
                label="Control",
                checkpoint=checkpoint(number),
            )
            for number, rate in enumerate(rates)
        )
        return max(tries, key=lambda trained: max((v["score"], -v["loss"]) for v in trained.history.validations))
    rate, stop_at = _cross_validate(lesson, rows, steps, rates) if isinstance(lesson, Lesson) else (rates[0], steps)
    return lesson.train(
        rows, 0, steps=steps, learning_rate=rate, stop_at=stop_at, label="Control", checkpoint=checkpoint(0)
    )


def _cross_validate(lesson: Lesson, rows: np.ndarray, steps: int, rates: list[float]) -> tuple[float, int]:
    """The rate and the stopping step, where labels are too few to keep any out of the final training."""
    parts = lesson.held_out_parts(folds=3, enough_rows=1000 if is_small(lesson.student) else 100)
    if not parts:
        return rates[0], steps
    weights = lesson.error_weights(np.concatenate(parts))
    hits: dict[tuple[float, int], np.ndarray] = {}
    for rate in rates:
        curves = [_held_out_hits(lesson, lesson.splitter.apart_from(rows, part), part, steps, rate) for part in parts]
        hits |= {(rate, step): np.concatenate([curve[step] for curve in curves]) for step in curves[0]}
    best = max(hits, key=lambda point: (round(hits[point] @ weights, 9), point[1]))
    # So few rows are noisy, and stopping too soon costs more than too late: take the last step that is as good.
    return max(point for point in hits if point[0] == best[0] and within_noise(hits[best] - hits[point], weights))


def _held_out_hits(
    lesson: Lesson, rows: np.ndarray, held: np.ndarray, steps: int, rate: float
) -> dict[int, np.ndarray]:
    """For each validated step, how right each held-out row is."""
    hits = []

    def record(model: Network) -> Judgement:
        right = (
            predictions(lesson.logits(model, held, lesson.options.precision), lesson.multi_label) == lesson.labels[held]
        )
        hits.append(right.reshape(len(held), -1).mean(1))
        return Judgement(float(hits[-1].mean()), 0.0)

    with tracking.to(()):
        trained = lesson.train(
            rows, 0, judge=record, validations=VALIDATIONS, steps=steps, learning_rate=rate, label="Control trial"
        )
    return {point["step"]: right for point, right in zip(trained.history.validations, hits, strict=True)}
