"""Which layers of a teacher matter most on the user's rows."""

import heapq
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tutee import progress
from tutee.students.anatomy import Anatomy

MAX_RETRIES = 4


def evenly(count: int, of: int) -> list[int]:
    """From the first layer to the last. Six of twelve are DistilBERT's."""
    return np.linspace(0, of - 1, count).round().astype(int).tolist()


@torch.no_grad()
def dropping_order(anatomy: Anatomy, distance: Callable[[Any], float], count: int) -> list[int]:
    """Until `count` are left, drop the layer without which the rest has the least `distance` from the teacher.

    Dropping a layer mostly raises the cost of dropping others, so only the cheapest candidates are measured again.
    """
    kept, dropped = list(range(anatomy.depth)), list[int]()

    def cost_of(without: int) -> float:
        value = distance(anatomy.view([layer for layer in kept if layer != without]))
        return float(np.nan_to_num(value, nan=1e30, posinf=1e30))

    with progress.bar("Choosing layers", len(kept) - count) as advance:
        reached, costs = (
            0.0,
            [(cost_of(layer), layer) for layer in kept if layer not in anatomy.fixed and count < len(kept)],
        )
        heapq.heapify(costs)
        fresh = {layer for _, layer in costs}
        while len(kept) > count:
            while costs[0][1] not in fresh and len(fresh) < MAX_RETRIES:
                fresh.add(layer := costs[0][1])
                heapq.heapreplace(costs, (cost_of(layer) - reached, layer))
            cost, layer = min(pair for pair in costs if pair[1] in fresh)
            costs = sorted(pair for pair in costs if pair[1] != layer)
            reached, fresh = reached + cost, set()
            kept.remove(layer)
            dropped.append(layer)
            advance(1)
    return dropped
