import pytest
from language_helpers import educated, saved


@pytest.fixture(scope="session")
def chat_teacher(tmp_path_factory):
    """The folder of a three-layer Llama that answers `questions`."""
    return saved(tmp_path_factory.mktemp("chat"), educated("llama"))


@pytest.fixture(scope="session")
def t5_teacher(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("t5"), educated("t5", steps=200))
