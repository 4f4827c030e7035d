"""Which layers of a language model matter most on the user's rows."""

import heapq
from collections.abc import Sequence

import torch

from tutee import progress
from tutee.data.examples import Example
from tutee.losses import forward_kl
from tutee.losses.fused import map_logits
from tutee.models.language import LanguageModel
from tutee.students import cut

MAX_RETRIES = 4


@torch.no_grad()
def important_layers(teacher: LanguageModel, sample: Sequence[Example], count: int) -> list[int]:
    """Drop, one by one, the layer without which the rest stays closest to the teacher in KL. The first stays.

    Dropping a layer mostly raises the cost of dropping others, so only the cheapest candidates are measured again.
    """
    kept = list(range(cut.depth(teacher.model)))
    cut.view(teacher.model, range(count))  # refuses a count that cuts nothing
    with teacher.arithmetic.active(), progress.bar("Choosing layers", len(kept) - count) as advance:
        whole = (teacher(sample).states, teacher.head)

        def distance(without: int) -> float:
            rest = teacher.with_model(cut.view(teacher.model, [layer for layer in kept if layer != without]))
            values = map_logits(lambda own, theirs, _: forward_kl(own, theirs), (rest(sample).states, rest.head), whole)
            return float(values.mean().nan_to_num(torch.inf))

        reached, costs = 0.0, [(distance(layer), layer) for layer in kept[1:]]
        heapq.heapify(costs)
        fresh = {layer for _, layer in costs}
        while len(kept) > count:
            while costs[0][1] not in fresh and len(fresh) < MAX_RETRIES:
                fresh.add(layer := costs[0][1])
                heapq.heapreplace(costs, (distance(layer) - reached, layer))
            cost, layer = min(pair for pair in costs if pair[1] in fresh)
            costs = sorted(pair for pair in costs if pair[1] != layer)
            reached, fresh = reached + cost, set()
            kept.remove(layer)
            advance(1)
    return kept
