"""Exports and API teachers against a real llama-server on loopback. `make test-llama` installs it."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
from helpers import sentences
from language_helpers import model_and_tokenizer, tokenizer

import tutee
from tutee.data.inputs import Texts
from tutee.options import ApiOptions
from tutee.teachers.prompted import ApiClassifier, Question
from tutee.teachers.providers import Endpoint
from tutee.workflows.buying import Account

pytestmark = pytest.mark.llama
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Write a Python function that adds 12345 and 678.", "Say  héllo,\n\n世界!"]


def post(url, **body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


@contextmanager
def serving(path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [os.environ["LLAMA_SERVER"], "-m", path, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    # Anthropic's protocol sends no temperature, so the server's own must be greedy.
    with subprocess.Popen([*command, "-c", "4096", "-np", "4", "-t", "2", "--temp", "0"]) as process:
        try:
            for _ in range(600):
                assert process.poll() is None
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    tutee.export(SMOL, path, format="gguf")
    with serving(path) as root:
        yield root


def test_greedy_answers_are_those_of_transformers(smol):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, words = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), AutoTokenizer.from_pretrained(SMOL)
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        read = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**read, max_new_tokens=24, do_sample=False)[0, read["input_ids"].shape[1] :]
        served = post(f"{smol}/v1/chat/completions", messages=messages, temperature=0, max_tokens=24)
        assert post(f"{smol}/tokenize", content=prompt)["tokens"] == words(prompt)["input_ids"]
        assert served["choices"][0]["message"]["content"] == words.decode(ids, skip_special_tokens=True)


LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 32


@pytest.mark.parametrize(
    ("family", "spaces", "changes"),
    [
        ("llama", True, {}),
        ("llama", False, {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("qwen2", False, {}),
    ],
)
def test_other_shapes_and_tokenizers_give_the_same_tokens_and_chances(family, spaces, changes):
    model, words = model_and_tokenizer(family, words=tokenizer(spaces=spaces), hidden_size=128, head_dim=32, **changes)
    tutee.export((model, words), "tiny.gguf")
    ids = words(text := "please tell me the word for hot and then that one again, é")["input_ids"]
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(0).detach()
    with serving("tiny.gguf") as root:
        assert post(f"{root}/tokenize", content=text, add_special=True)["tokens"] == ids
        served = post(f"{root}/completion", prompt=ids, n_predict=1, n_probs=5, grammar='root ::= "a"')
    found = {own["id"]: own["logprob"] for own in served["completion_probabilities"][0]["top_logprobs"]}
    assert np.allclose(list(found.values()), expected[list(found)], atol=0.03)


def test_it_gives_soft_targets_also_for_77_labels(smol, tmp_path):
    chat = Account(ApiOptions(base_url=f"{smol}/v1", concurrency=4), tmp_path).chat(Endpoint("openai", "smol"))
    texts = Texts(np.array([["My card has not arrived."], ["I love this film."], ["Awful."]], object))
    many = [
        f"{a}_{b}"
        for a in ["card", "cash", "bank", "fee", "pin", "rate", "app", "age", "tax", "loan", "bill"]
        for b in ["lost", "late", "wrong", "new", "old", "due", "high"]
    ]
    for labels in (["negative", "positive"], many):
        classifier = ApiClassifier(chat, Question(labels))
        assert classifier.flaws(texts) == [None] * 3
        chances = np.exp(classifier.logits(texts))
        assert np.allclose(chances.sum(1), 1, atol=1e-3)
        assert (chances.max(1) < 0.999).any()
    assert chat.server.dropped == set()


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_it_writes_rows_through_either_sdk(smol, provider):
    url = smol + "/v1" * (provider == "openai")
    funnel = tutee.synthesize(
        f"{provider}:smol", data=[PROMPTS[0], "Write a long story."], base_url=url, max_new_tokens=60
    )
    assert "Paris" in funnel["rows"][0]["messages"][1]["content"]
    assert funnel["rejected"] == {"cut-off": 1}


def test_it_teaches_a_classifier(smol, text_student):
    given = {"labels": "negative,positive", "data": sentences(24), "steps": 2, "control": False, "concurrency": 4}
    report = tutee.distill("openai:smol", text_student, base_url=f"{smol}/v1", **given).report
    assert (report["api"]["requests"], report["api"]["left_out"]) == (24, {})
