"""Which layers are matched, what a match compares, and how hard it pulls."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import blobs, mlp
from torch import nn

from tutee import TuteeError, losses
from tutee.data.batching import Sampler
from tutee.models.hardware import Arithmetic
from tutee.models.taps import Attended, Tap
from tutee.objectives.features import BALANCE_EVERY, Match, Side, Tutor, WithFeatures
from tutee.objectives.pairing import LayerPair, pair_layers
from tutee.objectives.soft_targets import SoftTargets, Targets

MASK, TAP = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]), Tap("1")
AS_GIVEN = [SimpleNamespace(arranged=lambda x: x)] * 2


def outline(depth, shape=(2, 5, 8), attends=True):
    blocks = [str(number) for number in range(depth)]
    shapes = dict.fromkeys(["embeddings", *blocks], shape)
    return SimpleNamespace(blocks=blocks, shapes=shapes, embeddings="embeddings", attending=blocks * attends)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("fitnet", ["0=2"]),
        ("relations", ["1=5"]),
        ("attention", ["0=2", "1=5"]),
        ("hidden", ["embeddings=embeddings", "0=2", "1=5"]),
    ],
)
def test_the_layers_of_2_blocks_and_of_6(kind, expected):
    pairs = pair_layers([kind], outline(2), outline(6), text=True, aligned=True)
    assert list(map(str, pairs)) == [f"{kind}:{pair}" for pair in expected]


@pytest.mark.parametrize(
    ("student", "message"),
    [
        (outline(2, (2, 17, 8)), "of which the student has 17 and the teacher 5"),
        (outline(2, attends=False), "the student's 1 does not call scaled_dot_product_attention"),
        (outline(0), "no inner layer in the student"),
    ],
)
def test_relations_that_cannot_be_compared_are_refused(student, message):
    with pytest.raises(TuteeError, match=message):
        pair_layers(["relations"], student, outline(6), text=False, aligned=True)


def matched(kind, own, theirs, mask=None, aligned=True):
    """The match, and its value for each row."""
    sides = [Side({TAP: read}, mask) for read in (own, theirs)]
    torch.manual_seed(0)
    match = Match(LayerPair(kind, TAP, TAP), Tutor(None, [], None, aligned, False, AS_GIVEN), *sides)
    return match(*sides)


@pytest.mark.parametrize("aligned", [True, False], ids=["token by token", "pooled"])
def test_padding_changes_no_hint(aligned):
    states = torch.randn(2, 5, 4), torch.randn(2, 5, 6)
    others = [own.masked_fill(MASK[..., None] == 0, 100) for own in states]
    torch.testing.assert_close(*(matched("fitnet", *own, MASK, aligned) for own in (states, others)))


def test_the_student_covers_the_teachers_attention():
    own, theirs = (Attended(*torch.randn(3, 2, 2, 5, 4)) for _ in range(2))
    expected = losses.attention_kl(own.query @ own.key.mT / 2, theirs.query @ theirs.key.mT / 2, MASK)
    torch.testing.assert_close(matched("attention", own, theirs, MASK), expected)


def test_an_images_tokens_are_its_map_without_the_class_token():
    maps = torch.randn(2, 3, 2, 2)
    tokens = torch.cat([torch.randn(2, 1, 3), maps.flatten(2).mT], 1)
    assert matched("attention", tokens, maps).max() < 1e-10


def test_the_kinds_share_the_strength_and_a_weight_never_rises():
    (x, y), model, teacher = blobs(12), mlp(), mlp(16, seed=1)
    sampler, targets = Sampler(np.arange(12), np.arange(0), 12, 0), Targets(None, y, torch.ones(12), 1, "", 0)
    inner = SoftTargets(model, lambda rows, _: [(rows, x)], sampler, targets)
    pairs = [LayerPair(kind, TAP, TAP) for kind in ("fitnet", "hidden")]
    tutor = Tutor(teacher, pairs, lambda _: (lambda: teacher(x), None), True, False, AS_GIVEN)
    objective = WithFeatures(inner, model, lambda _: None, tutor, 3, inner.prepare(0), Arithmetic(torch.device("cpu")))

    def pulls(step):
        own = objective.prepare(step)
        terms = objective(*own.batches)
        scaled = {name: terms[name] * objective.weights[name] / count for name, count in own.counts.items()}
        return [torch.autograd.grad(own, model[0].weight, retain_graph=True)[0].norm() for own in scaled.values()]

    labels, *kinds = pulls(0)
    assert [float(own / labels) for own in kinds] == pytest.approx([1.5, 1.5], rel=1e-4)
    before = objective.balance.clone()
    nn.init.normal_(model[2].weight, std=10)
    assert pulls(BALANCE_EVERY)[0] > 2 * labels
    assert torch.equal(objective.balance, before)
