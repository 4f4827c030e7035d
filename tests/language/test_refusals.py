"""Rows, options and models that cannot work for language models."""

from pathlib import Path

import pytest
import torch
from helpers import blobs, mlp, sentences
from helpers import tokenizer as word_pieces
from language_helpers import QUICK, model_and_tokenizer, prose, questions, saved, tokenizer
from transformers import ByT5Tokenizer

import tutee
from tutee import TuteeError

LLAMA, BERT = model_and_tokenizer("llama"), model_and_tokenizer("bert")
OTHER_WORDS = model_and_tokenizer("llama", words=tokenizer(size=310, spaces=True))
PROMPTS = [{"prompt": row["prompt"]} for row in questions(30)]
GIVEN = QUICK | {"teacher": LLAMA, "student": LLAMA, "data": questions(30), "steps": 1}
MASKED = {"teacher": BERT, "student": None, "data": prose(200), "generations": None, "max_new_tokens": None}


def without(token, family):
    model, words = model_and_tokenizer(family, eos_token_id=None)
    setattr(words, token, None)
    return model, words


def templated(template):
    return model_and_tokenizer("llama", words=tokenizer(template=template))


def broken():
    model, words = model_and_tokenizer("llama")
    model.model.norm.weight.data.fill_(torch.nan)
    return model, words


CASES = {
    "holds numbers. A language model needs texts": {"data": blobs(9)[0]},
    "a text of more than": {"data": [{"prompt": "a" * (2**24 + 1), "completion": "b"}]},
    "is not a message": {"data": [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant"}]}]},
    "reads one --text-column": {"text_column": "prompt,completion"},
    "cannot be written.*See --cache-dir": {"cache_dir": Path(__file__, "cache")},
    "is not a transformers language model": {"student": mlp()},
    "fewer embeddings than its tokenizer": {"student": model_and_tokenizer("llama", vocab_size=99)},
    "has no end token": {"student": without("eos_token", "llama")},
    "does not fit the chat template": {"student": templated("{{ raise_exception('No users.') }}")},
    "does not write each answer once": {"student": templated("{{ messages[0].content }}")},
    "has no mask token": MASKED | {"teacher": without("mask_token", "bert")},
    "needs its teacher's tokenizer": MASKED | {"student": model_and_tokenizer("bert", words=word_pieces())},
    "Perplexities under different tokenizers": {"student": OTHER_WORDS, "metric": "perplexity"},
    "sampled need one tokenizer": {"student": OTHER_WORDS, "teacher_cache": "sampled"},
    "of one kind and one tokenizer": {"student": OTHER_WORDS, "features": "hidden"},
    "both must be fast tokenizers": {"student": model_and_tokenizer("t5", words=ByT5Tokenizer(extra_ids=0))},
    "No training row has an answer": {"data": PROMPTS, "sequence_level": False},
    "--cosine-weight needs a student as wide": {"student": None, "student_width": 16, "cosine_weight": 1},
    "The teacher has one layer": {"teacher": model_and_tokenizer("bloom", layers=1), "student": None},
    "gives NaN or infinity. Try --teacher-precision": {"teacher": broken()},
    "is a gradient of reverse-kl": {"on_policy": 1, "policy_gradient": True, "loss": "jsd"},
    "--sampling-temperature must be above 0": {"on_policy": 1, "sampling_temperature": 0},
    "leaves no step for --sequence-level": {"on_policy": 1, "sequence_level": True},
    "--on-policy learns from the teacher alone": {"on_policy": 1, "teacher_weight": 0},
    "Leave it or --lora out": {"lora": 2, "features": "hidden"},
    "fresh weights must all train": {"lora": 2, "student": "tiny"},
}


@pytest.mark.parametrize("message", CASES)
def test_training(message):
    with pytest.raises(TuteeError, match=message):
        tutee.train(**GIVEN | CASES[message])


def exported(model=None, **config):
    return tutee.export(model or model_and_tokenizer("llama", **config), "model.gguf", quiet=True)


def with_another_weight():
    model, words = model_and_tokenizer("llama")
    model.gate = torch.nn.Parameter(torch.ones(1))
    return model, words


def choosing(labels):
    words = word_pieces()
    words.eos_token = "[SEP]"
    return tutee.distill(model_and_tokenizer("llama", words=words), data=sentences(40), labels=labels, quiet=True)


USE = {
    "is a masked model, which writes no answers": lambda: tutee.predict(BERT, ["a"]),
    "No row has an answer to score": lambda: tutee.evaluate(LLAMA, PROMPTS),
    "gives NaN or infinity": lambda: tutee.evaluate(broken(), questions(4), generations=0),
    "is not a trained language model: it lacks lm_head": lambda: tutee.evaluate(
        saved(Path("body"), (LLAMA[0].model, LLAMA[1])), questions(4), task="causal-lm"
    ),
    "cannot tell negative from other labels": lambda: choosing("negative,positive"),
    "scales its positions by dynamic": lambda: exported(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
    "has the weight gate, for which GGUF has no place": lambda: exported(with_another_weight()),
    "no way to make llama.cpp split texts": lambda: exported(words=word_pieces()),
}


@pytest.mark.parametrize("message", USE)
def test_using_a_model(message):
    with pytest.raises(TuteeError, match=message):
        USE[message]()
