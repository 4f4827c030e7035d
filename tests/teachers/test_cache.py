"""The teacher is paid once, and a changed teacher never meets old targets."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, blobs, customer_forest, customers, mlp, sentences
from torch import nn

import tutee
from tutee.data.inputs import Tensors
from tutee.teachers import cache, ensemble
from tutee.teachers.cache import Cache

X, Y = blobs(200)
SCALE = [1.0]


def computed(teacher, rows=200, **options):
    options = QUICK | {"steps": 2, "data": (X[:rows], Y[:rows])} | options
    return tutee.distill(teacher, **options).report["teacher_rows_computed"]


def test_only_new_rows_are_computed(teacher):
    assert computed(teacher, 150) == 150
    assert computed(teacher, 150, student=mlp(3), seed=5) == 0
    assert computed(teacher, data=(X.flip(0), Y.flip(0))) == 50


def test_equal_rows_are_computed_once(teacher):
    assert computed(teacher, data=X.repeat(2, 1)) == 200


def test_changed_weights_or_settings_start_a_new_entry(teacher):
    nudged, leaky = copy.deepcopy(teacher), copy.deepcopy(teacher)
    nudged[2].bias.data += 1e-6
    leaky[1] = nn.LeakyReLU(1e-9)
    assert [computed(model) for model in (teacher, nudged, leaky, teacher)] == [200, 200, 200, 0]
    assert computed(teacher, teacher_precision="bf16") == 200


def test_a_change_that_no_fingerprint_can_see_is_caught(teacher, monkeypatch):
    class Scaled(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * SCALE[0]

    assert [computed(Scaled(*teacher)) for _ in range(2)] == [200, 0]
    monkeypatch.setitem(globals(), "SCALE", [-1.0])
    assert computed(Scaled(*teacher)) == 200


def test_a_text_teacher_is_cached_by_its_truncation(text_teacher):
    counts = [computed(text_teacher, data=sentences(50), student_layers=1, max_length=n) for n in (None, None, 6)]
    assert counts == [50, 0, 50]


def test_a_refitted_equal_estimator_is_recognised():
    assert [computed(customer_forest(), data=customers(100)) for _ in range(2)] == [100, 0]


@pytest.mark.parametrize(("ids", "expected"), [((None, None), [200, 400]), (("v1", "v1", "v2"), [200, 200, 400])])
def test_a_callable_is_cached_across_runs_only_under_an_id(teacher, ids, expected):
    asked, totals = [], []
    for teacher_id in ids:
        computed(lambda x: asked.append(len(x)) or teacher(x), teacher_output="logits", teacher_id=teacher_id)
        totals.append(sum(asked))
    assert totals == expected


def test_answers_before_a_failure_are_kept(teacher):
    def fails_late(x):
        if len(x) > 1:
            raise ConnectionError
        return teacher(x)

    with pytest.raises(ConnectionError):
        computed(fails_late, teacher_output="logits", teacher_id="api")
    assert computed(lambda x: teacher(x), teacher_output="logits", teacher_id="api") == 197


def test_a_damaged_file_is_computed_again(teacher):
    computed(teacher)
    (path,) = Path("cache").rglob("*.arrow")
    path.write_bytes(path.read_bytes()[:900] + b"\xff" + path.read_bytes()[901:])
    assert [computed(teacher) for _ in range(2)] == [200, 0]


def test_a_teacher_that_bf16_changes_keeps_fp32(teacher, monkeypatch, tmp_path):
    from tutee.tasks.module import ModuleClassifier

    monkeypatch.setattr(ModuleClassifier, "gains_from_bf16", lambda self: True)
    touchy = nn.Sequential(nn.Linear(8, 8), *copy.deepcopy(teacher))
    touchy[0].weight.data, touchy[0].bias.data = torch.eye(8), torch.full((8,), 1000.0)
    touchy[1].bias.data -= touchy[1].weight.data.sum(1) * 1000
    inputs = Tensors({"": X})
    models = (ModuleClassifier(copy.deepcopy(model), "", torch.device("cpu")) for model in (teacher, touchy))
    assert [ensemble.CachedTeacher(m, tmp_path, "auto", inputs, inputs.keys()).precision for m in models] == [
        "bf16",
        "fp32",
    ]


def test_two_writers_and_merging_lose_nothing(tmp_path):
    keys, logits = Tensors({"": X}).keys(), X.numpy()
    writers = [Cache(tmp_path), Cache(tmp_path)]
    for row in range(cache.MAX_SHARDS + 10):
        writers[row % 2].put(keys[row : row + 2], logits[row : row + 2])
    writers[0].compact()
    found, stored = writers[1].get(keys[::-1])
    assert len(list(writers[1].paths())) == 1
    np.testing.assert_array_equal(stored, logits[::-1][found])
    assert found.sum() == cache.MAX_SHARDS + 11


def test_clearing_spares_paid_answers_and_others_files(teacher):
    computed(teacher)
    computed(lambda x: teacher(x), teacher_output="logits", teacher_id="api")
    for folder in Path("cache/teachers").iterdir():
        (folder / "notes.txt").write_text("mine")
    assert [entry["rows"] for entry in tutee.clear_cache()] == [200]
    assert [entry["paid"] for entry in tutee.list_cache()] == [True]
    tutee.clear_cache(paid=True)
    assert [path.name for path in Path("cache").rglob("*") if path.is_file()] == ["notes.txt"] * 2


def test_a_constant_in_a_closure_is_part_of_the_teacher(teacher):
    def clipping(limit):
        return lambda rows: torch.stack(rows).clamp(max=limit)

    assert [computed(teacher, student=mlp(), collate=clipping(limit)) for limit in (99, 98, 99)] == [200, 200, 0]
