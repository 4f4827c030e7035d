import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tutee.data.batching import Sampler, group_by_length, pack
from tutee.data.inputs import Texts
from tutee.data.mixtures import mix

LENGTHS = st.lists(st.integers(1, 70), min_size=1, max_size=80).map(np.array)
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(("labels", "batch_size"), [(1, 32), (3, 2), (40, 32), (900, 32)])
def test_every_step_sees_labelled_rows_and_an_epoch_sees_all(labels, batch_size):
    sampler = Sampler(np.arange(labels), np.arange(labels, 1000), batch_size, seed=0)
    steps = [sampler.at(step) for step in range(int(np.ceil(sampler.steps_per_epoch)))]
    assert all(len(rows) == batch_size and (rows < labels).any() for rows in steps)
    assert set(np.concatenate(steps)) == set(range(1000))


def test_labelled_rows_count_in_the_soft_term_only_as_their_share():
    sampler = Sampler(np.arange(10), np.arange(10, 1000), 32, seed=0)
    assert sampler.weights[sampler.at(0) < 10].sum() / sampler.weights.sum() == pytest.approx(0.01)


def test_any_step_can_be_drawn_first():
    walked, jumped = (Sampler(np.arange(7), np.arange(7, 50), 8, seed=3) for _ in range(2))
    assert [walked.at(step) for step in range(40)][33].tolist() == jumped.at(33).tolist()


@seeded
@given(LENGTHS)
def test_packed_rows_do_not_overlap_or_cross_lines(lengths):
    lines, width, starts, places = pack(lengths)
    slots = np.concatenate([np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)])
    assert len(set(slots)) == lengths.sum()
    assert slots.max() < lines * width
    assert (starts % width + lengths <= width).all()
    assert len(set(zip(starts // width, places, strict=True))) == len(lengths)


def test_packing_wastes_little():
    draw = np.random.default_rng(0)
    steps = [np.minimum(3 + draw.geometric(0.1, 64), 60) for _ in range(50)]
    assert sum(pack(lengths).lines * pack(lengths).width for lengths in steps) < 1.04 * np.sum(steps)


@seeded
@given(LENGTHS, st.sampled_from([0, 20]))
def test_groups_cover_every_row_within_the_limits(lengths, padding):
    groups = group_by_length(lengths, 200, 16, padding)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    for own in (lengths[group] for group in groups):
        assert len(own) <= 16
        assert own.sum() <= 200
        assert not padding or own.max() * len(own) - own.sum() <= padding


def test_mixtures_come_from_the_given_rows_and_outlive_a_files_growth():
    texts = Texts(np.array([[f"{i}a {i}b {i}c"] for i in range(1100)], object))
    before, after = (mix(texts, texts.keys(), np.arange(rows), 2 * rows).native() for rows in (1000, 1020))
    assert max(int(word[:-1]) for text in before for word in text.split()) < 1000
    assert len(set(before) & set(after)) > 0.9 * len(before)
