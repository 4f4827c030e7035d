"""A student cut from the teacher: its shape from the options or from a budget, its parts by importance."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee import processes, progress
from tutee.data.inputs import Inputs
from tutee.errors import TuteeError, listed
from tutee.models.latency import median_ms
from tutee.options import TrainOptions
from tutee.students import budget
from tutee.students.anatomy import Anatomy, Shape
from tutee.students.cut import Outputs, anatomy_of, cut
from tutee.students.importance import dropping_order, evenly
from tutee.tasks.network import Network

DEFAULT_SPEEDUP = 2.0
SIZES = ("speedup", "student_parameters", "student_layers", "kept_layers", "student_width", "student_units")
STUDY_PASSES, STUDY_ROWS, RANKING_ROWS, IMAGE_COST = 24, 12, 96, 4


class Probe(NamedTuple):
    """What the user's rows say about a model cut from the teacher."""

    speedup: Callable[[Any], float]
    distance: Callable[[Any], float] | None
    """From the teacher's outputs. Without it, layers are kept evenly."""
    outputs: Outputs
    least_share: float
    """Of the feed-forward units, that a budget leaves."""
    tries: int
    """The shapes that are compared."""


def settle_shape(teacher: Any, probe: Probe, options: TrainOptions, note: Callable[[str], None]) -> TrainOptions:
    """The options with the shape in place of the budget, so that they build the same student again."""
    shape = _shape(anatomy_of(teacher), probe, options, note)
    sizes = {"kept_layers": shape.layers, "student_width": shape.width or None, "student_units": shape.units or None}
    return options.replace(**dict.fromkeys(SIZES) | sizes)


@processes.once
def _shape(anatomy: Anatomy, probe: Probe, options: TrainOptions, note: Callable[[str], None]) -> Shape:
    whole = anatomy.whole
    if options.kept_layers or options.student_layers or options.student_width or options.student_units:
        count, width = options.student_layers or anatomy.depth, options.student_width or whole.width
        if count > anatomy.depth:
            raise TuteeError(f"The teacher has {anatomy.depth} layers. Give --student-layers below that.")
        if count < len(anatomy.fixed):
            raise TuteeError(f"This teacher cannot do with fewer than {len(anatomy.fixed)}. Raise --student-layers.")
        units = options.student_units or (whole.units and math.ceil(whole.units * width / whole.width))
        shapes = iter([Shape(options.kept_layers or budget.some_layers(anatomy, count), width, units)])
    else:
        shapes = _within_budget(anatomy, probe, options, note)
    anatomy.check(shape := next(shapes))
    return shape if options.kept_layers else _closest(anatomy, probe, shape, islice(shapes, probe.tries - 1))


@torch.no_grad()
def _closest(anatomy: Anatomy, probe: Probe, shape: Shape, deeper: Iterator[Shape]) -> Shape:
    """With its layers chosen. Of shapes of one cost, that which starts nearest to the teacher also ends there."""
    distance = probe.distance
    if distance is None:
        return shape._replace(layers=evenly(len(shape.layers), anatomy.depth))
    order = dropping_order(anatomy, distance, len(shape.layers))

    def chosen(shape: Shape) -> Shape:
        dropped = order[: anatomy.depth - len(shape.layers)]
        return shape._replace(layers=[layer for layer in anatomy.whole.layers if layer not in dropped])

    best, least = chosen(shape), None
    for other in map(chosen, deeper):
        least = distance(cut(anatomy.model, best, probe.outputs)) if least is None else least
        if not (own := distance(cut(anatomy.model, other, probe.outputs))) < least:
            break
        best, least = other, own
    return best


def _within_budget(
    anatomy: Anatomy, probe: Probe, options: TrainOptions, note: Callable[[str], None]
) -> Iterator[Shape]:
    def parameters(shape: Shape) -> int:
        return sum(p.numel() for p in anatomy_of(anatomy.view(shape.layers)).blank(*shape[1:]).parameters())

    def speedup(shape: Shape) -> float:
        shallow = shape[1:] == anatomy.whole[1:]
        return probe.speedup(anatomy.view(shape.layers) if shallow else cut(anatomy.model, shape))

    most, least, wanted = options.student_parameters, budget.smallest(anatomy), options.speedup or DEFAULT_SPEEDUP
    if anatomy.depth == 1 and not anatomy.whole.width:
        raise TuteeError("The teacher has one layer, so no student can be cut from it. Name one with --student.")
    progress.say(f"Looking for a student {f'of {most:,} parameters' if most else f'that is {wanted:g} times faster'}.")
    shapes = budget.shapes(
        anatomy, lambda own: parameters(own) <= most if most else speedup(own) >= wanted, probe.least_share
    )
    if first := next(shapes, None):
        return chain([first], shapes)
    if most:
        raise TuteeError(f"The smallest cut has {parameters(least):,} parameters. Raise --student-parameters.")
    reached = f"The smallest cut of the teacher is {speedup(least):.1f} times faster, not {wanted:g}."
    if options.speedup:
        raise TuteeError(f"{reached} Lower --speedup, or name another kind of model with --student.")
    note(reached)
    # Size is then not what takes the time, and a narrow student would lose much for nothing.
    return iter([Shape(least.layers, *anatomy.whole[1:]) if len(least.layers) < anatomy.depth else least])


def cut_model(teacher: Any, name: str, options: TrainOptions, outputs: Outputs) -> tuple[Any, str]:
    """The student of a settled shape, and its name."""
    assert options.kept_layers
    whole = anatomy_of(teacher).whole
    shape = Shape(options.kept_layers, options.student_width or whole.width, options.student_units or whole.units)
    parts = [f"{len(shape.layers)} of {len(whole.layers)} layers"]
    parts += [f"width {shape.width:,} of {whole.width:,}"] * (shape.width < whole.width)
    parts += [f"{shape.units:,} of {whole.units:,} feed-forward units"] * (shape.units < whole.units)
    progress.say(f"The student has {listed(parts)}. It keeps the layers {listed(shape.layers, 100)}.")
    return cut(teacher, shape, outputs), f"{name}, cut to {listed(parts)}"


def cut_network(
    teacher: Any, inputs: Inputs, keys: np.ndarray, options: TrainOptions, note: Callable[[str], None]
) -> tuple[Any, TrainOptions]:
    """The student, and the options with its shape."""
    probe = _network_probe(teacher, inputs, keys)
    options = settle_shape(teacher.model, probe, options, note)
    model, name = cut_model(teacher.model, teacher.name, options, probe.outputs)
    student = teacher.with_model(model.requires_grad_())
    student = copy.deepcopy(student, {id(model): model})
    student.name = name
    return student, options


def _network_probe(teacher: Network, inputs: Inputs, keys: np.ndarray) -> Probe:
    """On some of these rows. They are chosen by content, so not by the seed."""
    cost, row = IMAGE_COST if teacher.reads_images else 1, inputs.typical()
    sample = np.argsort(keys, kind="stable")[: (STUDY_PASSES * STUDY_ROWS + RANKING_ROWS) // cost]
    encoded, rows = teacher.encode(inputs.take(sample)), np.arange(len(sample))
    expected: list[Tensor] = []

    def run(model: Any, rows: np.ndarray, at_once: int | None) -> Iterator[Tensor]:
        network = teacher.with_model(model).eval()
        for _, batch in encoded.batches(rows, at_once, False):
            with teacher.arithmetic("auto").active():
                output = network(batch)
            yield output.float()

    def distance(model: Any) -> float:
        ranked = rows[-RANKING_ROWS // cost :]
        expected[:] = expected or run(teacher.model, ranked, None)
        return float(teacher.distance(torch.cat(list(run(model, ranked, None))), torch.cat(expected)))

    def speedup(model: Any) -> float:
        slow, fast = median_ms(
            [teacher.single_call(row), teacher.with_model(model).single_call(row)], min_rounds=4, seconds=0.25
        )
        return slow / fast

    def outputs(model: Any) -> Iterator[Tensor]:
        return run(model, rows[: STUDY_PASSES * STUDY_ROWS // cost], STUDY_ROWS // cost)

    return Probe(speedup, distance, outputs, least_share=1 / 3, tries=3)
