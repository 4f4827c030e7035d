"""Real checkpoints: their templates, tokenizers and heads are not those of any tiny stand-in."""

import numpy as np
import pytest
import torch

from tutee.data.dialogues import Turn
from tutee.models import kinds, loading
from tutee.models.dialect import Dialect
from tutee.models.generation import Decoding, generate
from tutee.models.language import LanguageModel
from tutee.models.vocabularies import Bridge

pytestmark = pytest.mark.real
SMOL, GPT2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"


def opened(name):
    kind = kinds.kind_of(name)
    model, tokenizer = loading.load(name, kind, False)
    return LanguageModel(model.float(), tokenizer, name, kind, torch.device("cpu"))


@pytest.mark.parametrize(
    ("name", "prompt", "expected"),
    [(SMOL, "What is the capital of France?", "Paris"), (T5, "translate English to German: Thank you.", "Dank")],
)
def test_the_fast_path_answers_and_stops(name, prompt, expected):
    model = opened(name)
    dialect = Dialect(model)
    (answer,) = generate(model, dialect, [dialect.prompt([Turn("user", prompt)], "")], Decoding(120))
    assert not model.slow_paths() and dialect.ended(answer.ids) and expected in dialect.answer_text(answer.ids)


def test_smollm_and_gpt2_align_through_accents_cjk_and_emoji():
    student, teacher = Dialect(opened(GPT2)), Dialect(opened(SMOL))
    answer = student.answer("A café in 東京 costs 1234 yen 👩‍🔬, naïvely.")
    theirs, own_spans, their_spans = Bridge(student, teacher).align(answer)
    spans = np.unique(own_spans)
    assert len(spans) > 10
    assert [student.text(answer[own_spans == s]) for s in spans] == [
        teacher.text(theirs[their_spans == s]) for s in spans
    ]
