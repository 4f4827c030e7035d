from unittest.mock import Mock

import pytest


@pytest.fixture(autouse=True)
def brief_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)
    monkeypatch.setattr("tutee.tallies.RESAMPLES", 40)
    monkeypatch.setattr("tutee.models.memory.gc", Mock())
