"""A teacher that cannot answer, or whose answers cannot be used."""

import socket
from pathlib import Path

import numpy as np
import pytest
from api_server import Fault, Server
from helpers import QUICK, blobs
from language_helpers import model_and_tokenizer, questions, wrapped
from sklearn.tree import DecisionTreeClassifier

import tutee
from tutee import TuteeError
from tutee.teachers import connection, providers
from tutee.teachers.cache import Cache
from tutee.teachers.language import LanguageTeacher

X, Y = (own.numpy() for own in blobs(40))
GIVEN = QUICK | {"data": (X, Y % 2), "steps": 1}


@pytest.mark.parametrize(
    ("answer", "output", "message"),
    [
        (lambda rows: rows["text"], "logits", "failed on"),
        (lambda rows: ["spam"] * len(rows), "logits", "did not return numbers"),
        (lambda rows: np.zeros((len(rows), 2, 2)), "logits", r"returned the shape \(1, 2, 2\) for 1 rows"),
        (lambda rows: np.zeros((len(rows), 2 + (len(rows) > 1))), "logits", "gave 2 classes before and gives 3 now"),
        (lambda rows: {0, 1}, "labels", "must return a list with a label for each"),
        (lambda rows: [None] * len(rows), "labels", "returned an empty label"),
        (lambda rows: [{"label": "a", "score": 1}] * len(rows), "probabilities", "gives one class a row"),
        (lambda rows: [{"a": 0, "bc"[len(rows) > 1]: 1}] * len(rows), "logits", "gave the classes a, b, and now a, c"),
    ],
)
def test_a_callable(answer, output, message):
    with pytest.raises(TuteeError, match=message):
        tutee.distill(answer, teacher_output=output, **GIVEN)


@pytest.mark.parametrize(
    ("fitted_on", "message"),
    [(None, "not a fitted classifier"), ((X, np.c_[Y, Y]), "not yes or no"), ((X[:, :3], Y), "cannot read these rows")],
)
def test_an_estimator(fitted_on, message):
    tree = DecisionTreeClassifier()
    with pytest.raises(TuteeError, match=message):
        tutee.distill(tree.fit(*fitted_on) if fitted_on else tree, **GIVEN)


def test_a_cache_that_cannot_be_written_or_is_cleared_meanwhile(teacher, monkeypatch):
    Path("file").touch()
    with pytest.raises(TuteeError, match=r"cannot be written.*See --cache-dir"):
        tutee.distill(teacher, cache_dir="file/cache", **GIVEN)
    monkeypatch.setattr(Cache, "compact", Cache.clear)
    with pytest.raises(TuteeError, match="was cleared while in use"):
        tutee.distill(teacher, **GIVEN)


def test_a_language_model_that_changes_while_it_is_out_of_memory(tmp_path):

    seeds = iter(range(2))
    teacher = LanguageTeacher(lambda: wrapped("llama", seed=next(seeds)), tmp_path)
    teacher._model = None
    with pytest.raises(TuteeError, match="has changed since this run began"):
        _ = teacher.model


@pytest.fixture(scope="module")
def server():
    """It knows no route, and takes no tokens."""

    def answer(body):
        raise Fault(*((404, "Not Found") if "messages" in body else (400, "too long")))

    with Server(answer) as own:
        yield own


WRITING = {
    "openai: names no model": {"teacher": "openai:"},
    "no such route or model.*usually ends in /v1": {},
    "cannot serve two providers": {"judge": "anthropic:m"},
    "take no --sampling-temperature": {"teacher": "anthropic:m", "sampling_temperature": 1},
    "--seed-tasks has no task": {"data": None, "seed_tasks": [" "], "count": 1},
    "has no column topic": {"data": None, "topics": {"subject": ["owls"]}, "count": 1},
    "--eval-data holds no text": {"eval_data": {"score": [1, 2]}},
    "writes no text, so it cannot be the judge": {"judge": model_and_tokenizer("bert")},
}


@pytest.mark.parametrize("message", WRITING)
def test_writing_rows(server, message):
    given = {"teacher": "openai:m", "data": ["Why?"], "base_url": server.url, "quiet": True}
    with pytest.raises(TuteeError, match=message):
        tutee.synthesize(**given | WRITING[message])


TEACHING = {
    "--no-sequence-level leaves openai:m nothing to teach": {"teacher": "openai:m", "sequence_level": False},
    "an API has none": {"teacher": "openai:m", "student": "tiny"},
    "openai:s is behind an API": {"teacher": "openai:m", "student": "openai:s"},
    "no other --temperature than 1": {"temperature": 2},
    "of a causal student only": {"student": model_and_tokenizer("t5")},
    "failed to score a row.*too long": {},
}


@pytest.mark.parametrize("message", TEACHING)
def test_an_api_as_a_language_models_teacher(server, message):
    given = {"teacher": "vllm:m", "student": model_and_tokenizer("llama"), "data": questions(30), "quiet": True}
    with pytest.raises(TuteeError, match=message):
        tutee.train(base_url=server.url, **given | TEACHING[message])


@pytest.mark.parametrize(
    ("key", "message"), [("", "OPENAI_API_KEY is not set"), ("sk-…", "that no key has"), ("sk-1", "does not answer")]
)
def test_a_provider_needs_a_key_and_must_answer(monkeypatch, key, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(type(providers.PROTOCOLS["openai"]), "home", f"https://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setattr(connection, "SDK_RETRIES", 0)
        monkeypatch.setenv("OPENAI_API_KEY", key)
        with pytest.raises(TuteeError, match=message):
            tutee.synthesize("openai:m", data=["Why?"], quiet=True)
