"""Rows and options that cannot work for a tagger, a regressor or an embedding model."""

import pytest
import torch
from encoder_helpers import TAGS, tagged
from helpers import blobs, sentences, text_model, tokenizer
from transformers import AutoModelForTokenClassification
from vision_helpers import image_model, picture, processor

import tutee
from tutee import TuteeError

TAGGER = AutoModelForTokenClassification.from_config(text_model("bert", 2, TAGS).config), tokenizer()
REGRESSOR = text_model("bert", classes=["score"]), tokenizer()
BACKBONE, NUMBERS = (image_model("vit", head=False), processor("vit")), blobs(20)[0]

CASES = {
    "holds no text, and the model tags words": {"data": NUMBERS},
    "has a word a row": {"data": {"tokens": ["a", "film"], "tags": ["O", "O"]}},
    "is over 1,000,000 characters": {"data": ["a " * 500_001]},
    "words. Split it into sentences": {"data": ["a " * 100_001]},
    "has no words in the column": {"data": {"tokens": [[], []]}},
    "must be numbers from 0 to 4": {"data": [{"tokens": ["a", "film"], "ner_tags": [0, 5]}], "labels": TAGS},
    "--metric bleu does not score token-classification": {"metric": "bleu"},
    "leaves nothing to learn from": {"data": sentences(40).text, "teacher_weight": 0},
    "has 2 outputs, and Tutee distils regressors of one": {"teacher": (text_model("bert"), tokenizer())}
    | {"data": sentences(40).text, "task": "text-regression"},
    "holds no images, and the model reads those": {"teacher": BACKBONE, "data": NUMBERS},
}


@pytest.mark.parametrize("message", CASES)
def test_training(message):
    with pytest.raises(TuteeError, match=message):
        tutee.train(**{"teacher": TAGGER, "data": tagged(40), "steps": 1, "quiet": True} | CASES[message])


def test_scoring_needs_labels_or_a_teacher_of_the_same_space():
    with pytest.raises(TuteeError, match="No row has a label"):
        tutee.evaluate(REGRESSOR, sentences(9).text)
    narrow = image_model("vit", head=False, hidden_size=16), processor("vit")
    with pytest.raises(TuteeError, match="gives 16 numbers and its teacher 32"):
        tutee.evaluate(narrow, [picture("red", seed) for seed in range(4)], BACKBONE)


def test_a_score_of_nan_is_no_answer():
    model = text_model("bert", classes=["score"])
    model.classifier.bias.data.fill_(torch.nan)
    with pytest.raises(TuteeError, match="returned NaN or infinity"):
        tutee.predict((model, tokenizer()), ["a film"])


def test_an_export_is_not_checked_on_rows_without_an_entity(monkeypatch):
    model = AutoModelForTokenClassification.from_config(TAGGER[0].config)
    model.classifier.bias.data[TAGS.index("O")] = 99
    monkeypatch.setattr("tutee.workflows.export._write", lambda *_: None)
    monkeypatch.setattr(
        "tutee.workflows.export._check",
        lambda network, inputs, agreement, *_: agreement(*[network.logits(inputs)] * 2),
    )
    with pytest.raises(TuteeError, match="finds no entity in these rows"):
        tutee.export((model, tokenizer()), "model.onnx", data=tagged(4))


def test_an_embedding_model_must_pool_a_transformers_states_in_a_known_way(tmp_path):
    from sentence_transformers import SentenceTransformer

    for part in (text_model("bert").bert, tokenizer()):
        part.save_pretrained(tmp_path)
    model = SentenceTransformer(str(tmp_path), device="cpu")
    model[0].register_forward_hook(lambda _, __, found: found | {"token_embeddings": found["token_embeddings"] + 1})
    with pytest.raises(TuteeError, match="in a way of its own"):
        tutee.predict(model, ["a film"])
    model[1] = torch.nn.Identity()
    with pytest.raises(TuteeError, match="not a transformer followed by pooling"):
        tutee.predict(model, ["a film"])
