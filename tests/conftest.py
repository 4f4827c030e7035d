import pytest
import torch
from helpers import blobs, mlp, save_text_model, sentences, trained


@pytest.fixture(autouse=True)
def own_cache_and_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTEE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def teacher():
    """Right on about 99% of `blobs`."""
    return trained(mlp(64), *blobs(600, seed=99))


@pytest.fixture(scope="session")
def text_teacher(tmp_path_factory):
    """The folder of a four-layer BERT that has learnt `sentences`."""
    return save_text_model(tmp_path_factory.mktemp("teacher"), "bert", layers=4, learn=sentences(400, seed=99))


@pytest.fixture(scope="session")
def text_student(tmp_path_factory):
    """The folder of an untrained DistilBERT with another vocabulary."""
    return save_text_model(tmp_path_factory.mktemp("student"), "distilbert", layers=1, classes=None, shuffle=True)
