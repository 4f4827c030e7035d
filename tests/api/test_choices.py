import math

import numpy as np
import pytest
import torch
from helpers import save_text_model
from language_helpers import wrapped

import tutee
from tutee import TuteeError
from tutee.data.inputs import Texts
from tutee.teachers.chat import Reply
from tutee.teachers.choices import Token, chances, chosen
from tutee.teachers.prompted import LocalClassifier, Question

LABELS = ["card", "card_arrival", "card_linking", "refund"]


def tokens(*steps):
    """Each step's first key is the token that was written."""
    return [
        Token(next(iter(step)).encode(), {text.encode(): math.log(p) if p else -9999 for text, p in step.items()})
        for step in steps
    ]


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ('{"label": "card_arrival"}', "card_arrival"),
        ('```json\n{"label": "refund"}\n```', "refund"),
        ("**Card arrival**.", "card_arrival"),
        ("<think>card?</think>\nLabel: refund", "refund"),
        *(
            (text, None)
            for text in ("not a refund", "refund or card", "", "null", "2", "card_", '{"label": null}', "[")
        ),
    ],
)
def test_only_a_whole_label_is_an_answer(text, label):
    assert chosen(text, LABELS) == label


def test_labels_that_share_a_first_token_get_their_own_chances():
    written = tokens(
        {'{"label":': 0.001},
        {' "card': 0.6, ' "ref': 0.2, ' "hello': 0.2},
        {"_": 0.9, '"}': 0.1},
        {"link": 0.8, "arr": 0.2},
        {"ing": 0.5, "ed": 0.5},
        {'"}': 1},
    )
    expected = {"card": 0.075, "card_arrival": 0.135, "card_linking": 0.54, "refund": 0.25}
    assert chances('{"label": "card_linking"}', written, LABELS) == pytest.approx(expected)


def test_a_label_that_begins_another_and_spellings_of_one_label():
    assert chances("card", tokens({"card": 0.5, "Refund": 0.3, "refund": 0.2}), LABELS) == {"card": 0.5, "refund": 0.5}


@pytest.mark.parametrize("written", [[], tokens({"refund": 0, "card": 0.9}), [Token(b"refund", {b"card": -0.1})]])
def test_without_usable_log_probabilities_the_answer_has_all(written):
    assert chances("refund", written, LABELS) == {"refund": 1.0}


@pytest.mark.parametrize(
    ("text", "flaw"),
    [
        ("I’m sorry, but I can’t help with that.", "refused"),
        ("I cannot assist with this request.", "refused"),
        ("As an AI language model, I don't have access to the news.", "refused"),
        ("I'm sorry for the confusion, but as a text-based AI, I don't have the ability to decide.", "refused"),
        ("I'm sorry for your loss. I can't imagine how hard it is.", None),
        ("Sorry for the wait, I have access to your account now.", None),
        ("I'm a helpful AI assistant. I know of maps, but I don't have the ability to compare them.", "refused"),
        ("I'm sorry to hear that. Try rest and tea.", None),
        ("I can't help but smile when spring comes.", None),
        ("I can't wait to see you!", None),
        (" \n", "empty"),
    ],
)
def test_refusals_are_told_from_answers(text, flaw):
    assert Reply(text).flaw == flaw


def constrained(classifier, text, label):
    """The chance of writing a label in either case, token by token through the model's own forward."""
    dialect, model, total = classifier.dialect, classifier.model.model, 0
    spellings = [dialect.answer(own).tolist() for name in classifier.classes for own in (name, name.capitalize())]
    prompt = classifier._fitting([text]).tolist()
    for ids in (dialect.answer(own).tolist() for own in (label, label.capitalize())):
        if dialect.kind == "seq2seq-lm":
            logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[0, *ids[:-1]]])).logits[0]
        else:
            logits = model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :]
        allowed = [sorted({own[at] for own in spellings if own[:at] == ids[:at]}) for at in range(len(ids))]
        total += math.prod(float(logits[at, may].softmax(0)[may.index(ids[at])]) for at, may in enumerate(allowed))
    return total


@pytest.mark.parametrize("family", ["llama", "t5", "bloom"])
@torch.no_grad()
def test_a_local_model_gives_77_labels_the_chances_of_constrained_writing(family):
    words = ["hot", "cold", "big", "small", "up", "down", "wet", "dry", "fast", "slow", "old"]
    labels = [f"{first} {second}".strip() for first in words for second in ("", *words[:6])]
    model = wrapped(family, **({"max_position_embeddings": 1024} if family == "llama" else {}))
    model.token_limit = 1024
    classifier, texts = LocalClassifier(model, Question(labels)), ["please tell me", "now"]
    found = np.exp(classifier.logits(Texts(np.array(texts, object)[:, None])))
    assert found.shape == (2, 77)
    assert np.allclose(found.sum(1), 1, atol=1e-4)
    for row, column in [(0, 0), (0, 1), (1, 2), (1, 40), (0, 76)]:
        assert found[row, column] == pytest.approx(constrained(classifier, texts[row], labels[column]), abs=1e-4)
    assert len(np.unique(found[0, :7])) == 7


def test_a_long_text_is_cut_and_never_the_labels():
    model = wrapped("llama", max_position_embeddings=128)
    model.token_limit = 128
    classifier = LocalClassifier(model, Question(["hot", "cold"]))
    assert "hot, cold" in classifier.dialect.text(prompt := classifier._fitting(["word " * 500]))
    assert 100 < len(prompt) <= 128
    assert classifier.truncated(Texts(np.array([["word " * 500], ["word"]], object))).tolist() == [True, False]
    with pytest.raises(TuteeError, match="The instruction and the labels take"):
        LocalClassifier(model, Question(["hot", "cold"], "tell me " * 100))


def test_a_local_chat_model_teaches_and_is_asked_once(t5_teacher, text_student):
    from helpers import sentences

    given = {"labels": "hot,cold", "instruction": "now", "data": sentences(40)[["text"]], "steps": 2, "quiet": True}
    first, second = (tutee.distill(t5_teacher, text_student, **given).report for _ in range(2))
    assert (first["task"], first["classes"]) == ("text-classification", ["hot", "cold"])
    assert (first["teacher_rows_computed"], second["teacher_rows_computed"]) == (40, 0)


@pytest.mark.parametrize("multi_label", [False, True])
def test_an_nli_model_scores_as_the_zero_shot_pipeline(tmp_path, multi_label):
    from transformers import pipeline

    from tutee.options import TrainOptions
    from tutee.workflows.scene import Scene, teachers_of

    folder = save_text_model(
        tmp_path / "nli",
        "bert",
        classes=("contradiction", "neutral", "entailment"),
        initializer_range=0.5,
        label2id={"contradiction": 0, "neutral": 1, "entailment": 2},
    )
    texts, labels = ["the film was good", "a dull plot"], ["good", "bad", "fine"]
    given = {"teacher": folder, "data": texts, "labels": labels, "instruction": "it was {}", "multi_label": multi_label}
    scene = Scene(TrainOptions.parse(given), teachers_of(folder, "teacher"), data={"data": texts})
    logits = torch.tensor(scene.teacher_logits(np.arange(2)))
    theirs = pipeline("zero-shot-classification", folder)(
        texts, labels, hypothesis_template="it was {}", multi_label=multi_label
    )
    expected = [[dict(zip(row["labels"], row["scores"], strict=True))[label] for label in labels] for row in theirs]
    assert np.allclose(logits.sigmoid() if multi_label else logits.softmax(1), expected, atol=1e-4)
