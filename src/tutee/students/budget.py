"""The largest shapes of a student that meet a budget of time or of parameters."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from tutee.students.anatomy import Anatomy, Shape

UNIT_STEPS = 16


def some_layers(anatomy: Anatomy, count: int) -> list[int]:
    """Any that make a model of this depth."""
    others = [layer for layer in anatomy.whole.layers if layer not in anatomy.fixed]
    return sorted([*anatomy.fixed, *others[: count - len(anatomy.fixed)]])


def smallest(anatomy: Anatomy) -> Shape:
    return _shape(anatomy, len(anatomy.fixed), anatomy.widths[0], 1 / 4)


def _shape(anatomy: Anatomy, depth: int, width: int, share: float) -> Shape:
    """`share` is of the feed-forward units that the teacher would have at this width."""
    whole = anatomy.whole
    units = whole.units and whole.units * share * width / whole.width
    step = 64 if units >= 512 else 8
    if (width, share) != (whole.width, 1) and units:
        units = min(whole.units, max(1, round(units / step)) * step)
    return Shape(tuple(some_layers(anatomy, depth)), width, int(units))


def shapes(anatomy: Anatomy, fits: Callable[[Shape], bool], least_share: float) -> Iterator[Shape]:
    """The largest shapes that `fits` allows: a shallow and wide one, then up to two that are deeper and narrower.

    Each has at least `least_share` of the feed-forward units that its width would have.
    """
    whole, fits = anatomy.whole._replace(layers=tuple(anatomy.whole.layers)), cache(fits)
    shallow = max(2, len(anatomy.fixed), anatomy.depth // 4)
    shares = [least_share, *(n / UNIT_STEPS for n in range(1, UNIT_STEPS + 1) if n / UNIT_STEPS > least_share)]

    def last(candidates: Sequence[Shape]) -> Shape | None:
        """The last that fits. The teacher itself never does."""
        count = bisect_left(candidates, True, key=lambda shape: shape == whole or not fits(shape))
        return candidates[count - 1] if count else None

    def widening(depth: int, least: float) -> list[Shape]:
        widths = (width for width in anatomy.widths if width >= least * whole.width)
        return [_shape(anatomy, depth, width, least_share) for width in widths]

    def from_wide(depth: int) -> list[Shape]:
        return widening(
            depth, 1 if depth > shallow else 0 if depth == len(anatomy.fixed) else 1 / 2 if depth > 2 else 1 / 4
        )

    def filled(shape: Shape) -> Shape:
        return last([_shape(anatomy, len(shape.layers), shape.width, share) for share in shares]) or shape

    if not (first := last([from_wide(depth)[0] for depth in range(len(anatomy.fixed), anatomy.depth + 1)])):
        yield from [smallest(anatomy)] * fits(smallest(anatomy))
        return
    yield filled(last(from_wide(depth := len(first.layers))) or first)
    for deeper in sorted({math.ceil(math.sqrt(depth * anatomy.depth)), anatomy.depth} - {depth}):
        if not whole.width or not (shape := last(widening(deeper, 1 / 4))):
            return
        yield filled(shape)
