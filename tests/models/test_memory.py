"""A lack of memory is named, and no other error is taken for one."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tutee import TuteeError, processes
from tutee.models import memory

FULL, OTHER = torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("The shapes differ.")


@pytest.mark.parametrize(
    ("error", "sharded", "kind", "message"),
    [
        (FULL, False, TuteeError, "out of memory on one row"),
        (FULL, True, TuteeError, "beside a sharded teacher"),
        (OTHER, False, RuntimeError, "The shapes differ"),
    ],
)
def test_a_group_that_cannot_be_halved(monkeypatch, error, sharded, kind, message):
    monkeypatch.setattr(memory, "gc", Mock())
    monkeypatch.setattr(processes, "in_lockstep", lambda: sharded)
    with pytest.raises(kind, match=message):
        list(memory.within_memory([np.arange(2)], Mock(side_effect=error)))


@pytest.mark.parametrize(
    ("error", "kind", "message"), [(FULL, TuteeError, "Take a smaller student"), (OTHER, RuntimeError, "shapes differ")]
)
def test_what_no_smaller_batch_helps(error, kind, message):
    with pytest.raises(kind, match=message), memory.naming_memory():
        raise error
