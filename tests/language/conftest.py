from unittest.mock import Mock

import pytest
from language_helpers import educated, saved


@pytest.fixture(autouse=True)
def brief_measuring(monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)
    monkeypatch.setattr("tutee.text_metrics.RESAMPLES", 40)
    monkeypatch.setattr("tutee.models.hardware.gc", Mock())


@pytest.fixture(scope="session")
def chat_teacher(tmp_path_factory):
    """The folder of a three-layer Llama that answers `questions`."""
    return saved(tmp_path_factory.mktemp("chat"), educated("llama"))


@pytest.fixture(scope="session")
def t5_teacher(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("t5"), educated("t5", steps=200))
