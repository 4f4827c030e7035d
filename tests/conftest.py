import pytest
import torch
from encoder_helpers import save_embedder, save_tagger
from helpers import blobs, mlp, save_text_model, sentences, trained
from language_helpers import educated, saved
from vision_helpers import save_image_model


@pytest.fixture(autouse=True)
def own_cache_and_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TUTEE_CACHE_DIR", str(tmp_path / "cache"))
    for provider in ("OPENAI", "ANTHROPIC"):  # no test may use a real key, or reach a real provider
        monkeypatch.delenv(f"{provider}_API_KEY", raising=False)
        monkeypatch.delenv(f"{provider}_BASE_URL", raising=False)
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
def image_teacher(tmp_path_factory):
    """The folder of a ResNet that tells the colours of `vision_helpers.picture`."""
    return save_image_model(tmp_path_factory.mktemp("resnet"), "resnet", learn=True)


@pytest.fixture(scope="session")
def tagger(tmp_path_factory):
    """The folder of a three-layer BERT that has learnt `tagged`."""
    return save_tagger(tmp_path_factory.mktemp("tagger"))


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """The folder of a sentence-transformers model with a prefix for queries and one for passages."""
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="session")
def text_student(tmp_path_factory):
    """The folder of an untrained DistilBERT with another vocabulary."""
    return save_text_model(tmp_path_factory.mktemp("student"), "distilbert", layers=1, classes=None, shuffle=True)


@pytest.fixture(scope="session")
def chat_teacher(tmp_path_factory):
    """The folder of a three-layer Llama that answers `questions`."""
    return saved(tmp_path_factory.mktemp("chat"), educated("llama"))


@pytest.fixture(scope="session")
def t5_teacher(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("t5"), educated("t5", steps=200))
