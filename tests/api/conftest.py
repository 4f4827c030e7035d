from contextlib import ExitStack

import pytest
from api_server import Server


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)
    monkeypatch.setattr("tutee.tallies.RESAMPLES", 40)


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda *settings: servers.enter_context(Server(*settings))
