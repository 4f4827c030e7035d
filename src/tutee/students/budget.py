"""The largest shape of a student that meets a budget of time or of parameters."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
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


def largest(anatomy: Anatomy, fits: Callable[[Shape], bool], least_share: float) -> Shape | None:
    """None if no shape `fits`.

    Layers and feed-forward units go first, down to `least_share` of those units, since what is left still works
    together. A narrower hidden state disturbs every layer, so it comes in only when few layers are left.
    """
    whole, fits = anatomy.whole, cache(fits)
    shallow = max(2, len(anatomy.fixed), anatomy.depth // 4)

    def widths(depth: int) -> list[int]:
        least = 1 if depth > shallow else 0 if depth == len(anatomy.fixed) else 1 / 2 if depth > 2 else 1 / 4
        return [width for width in anatomy.widths if width >= least * whole.width]

    def last(values: Sequence[float], shape_of: Callable[..., Shape]) -> int:
        """The place of the last value that fits, or -1. The teacher itself never does."""
        shapes = [shape_of(value) for value in values]
        return (
            bisect_left(shapes, True, key=lambda shape: shape == (tuple(whole.layers), *whole[1:]) or not fits(shape))
            - 1
        )

    depths = range(len(anatomy.fixed), anatomy.depth + 1)
    place = last(depths, lambda depth: _shape(anatomy, depth, widths(depth)[0], least_share))
    if place < 0:
        return smallest(anatomy) if fits(smallest(anatomy)) else None
    depth = depths[place]
    width = widths(depth)[1 + last(widths(depth)[1:], lambda own: _shape(anatomy, depth, own, least_share))]
    shares = [least_share, *(n / UNIT_STEPS for n in range(1, UNIT_STEPS + 1) if n / UNIT_STEPS > least_share)]
    return _shape(anatomy, depth, width, shares[1 + last(shares[1:], lambda own: _shape(anatomy, depth, width, own))])
