import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from encoder_helpers import TAGS, conll, letters_tokenizer, tagged
from helpers import text_model

import tutee
from tutee import TuteeError
from tutee.data.tags import Scheme
from tutee.data.words import Words
from tutee.tasks.tagging import Tagger

QUICK = {"steps": 60, "learning_rate": 3e-3, "control": False, "quiet": True}


def f1(model, data, **given):
    return tutee.evaluate(model, data, quiet=True, **given)["models"]["student"]["scores"]


def test_a_tagger_is_distilled_saved_and_run_without_tutee(tagger):
    from transformers import pipeline

    Path("train.conll").write_text(conll(tagged(300)))
    report = tutee.distill(tagger, data="train.conll", student_layers=2, out="out", **QUICK | {"control": True}).report
    assert (report["task"], report["metric"], report["teacher_weight"]) == ("token-classification", "f1", 0.7)
    assert report["models"]["student"]["score"] > 0.9 * report["models"]["teacher"]["score"] > 0.7
    assert report["models"]["control"] and "F1" in Path("out/report.html").read_text()
    text = "The film  was awful, so very good"
    own, empty = tutee.predict("out", [text, ""])
    theirs = pipeline("token-classification", "out", aggregation_strategy="first")(text)
    assert [(e["start"], e["end"], e["type"]) for e in own["entities"]] == [
        (e["start"], e["end"], e["entity_group"]) for e in theirs
    ]
    assert own["entities"][-1]["text"] == "good" and empty["tags"] == []
    assert tutee.train("out/run.yaml", out="again", steps=1, control=False).report["teacher_rows_computed"] == 0


def test_words_align_across_tokenizers_and_long_sentences_lose_none(tagger):
    from transformers import AutoModelForTokenClassification

    words = letters_tokenizer()
    config = text_model("distilbert", 1, TAGS, vocab_size=len(words)).config
    model = AutoModelForTokenClassification.from_config(config).eval()
    student, sentences = Tagger(model, words, "", torch.device("cpu"), None), [["so", "awful", "\u200b", "plot"], ["a"]]
    found = student.logits(Words.of([*sentences, ["lovely"] * 30]))
    assert student.packs and found.shape == (35, 5)
    batch = words(["so", "awful", "[UNK]", "plot"], is_split_into_words=True, return_tensors="pt")
    firsts = [batch.word_ids().index(word) for word in range(4)]
    assert np.allclose(found[:4], model(**batch).logits[0, firsts].detach(), atol=1e-5)
    texts = [" ".join(row["tokens"]) for row in tagged(200)]
    report = tutee.distill(tagger, (model, words), data=texts, features="hidden", **QUICK | {"steps": 5}).report
    assert (report["metric"], report["reference"]) == ("f1 agreement", "teacher")


@pytest.mark.parametrize(
    "tags",
    [
        "B-GOOD I-GOOD B-GOOD O B-BAD",
        "I-GOOD I-GOOD B-GOOD O I-BAD",
        "B-GOOD E-GOOD S-GOOD O S-BAD",
        "B-good L-good U-good O U-bad",
    ],
)
def test_every_scheme_gives_the_same_entities(tags):
    ids, merged = Scheme(TAGS).ids(np.array(tags.split(), object), np.array([5]), str)
    assert (ids.tolist(), merged) == ([1, 2, 1, 0, 3], False)


def test_f1_counts_whole_entities_and_io_tags_do_not_punish_neighbours():
    scheme, counts = Scheme(TAGS), np.array([3, 2])
    ids, merged = scheme.ids(np.array(["GOOD", "GOOD", "GOOD", "GOOD", "O"], object), counts, str)
    assert (ids.tolist(), merged) == ([1, 2, 2, 1, 0], True)
    said = np.array([1, 1, 2, 2, 3])
    assert scheme.entities(said, counts).tolist() == [[0, 1, 0], [1, 3, 0], [3, 4, 0], [4, 5, 1]]
    assert scheme.entities(said, counts, merged).tolist() == [[0, 3, 0], [3, 4, 0], [4, 5, 1]]


def test_the_scores_are_those_of_the_predictions(tagger):
    rows = tagged(60)
    for row in rows[::3]:
        row["ner_tags"][0] = "B-BAD"
    answers, scheme = tutee.predict(tagger, rows), Scheme(TAGS)

    def entities(tags, row):
        return {
            (row, *e) for e in scheme.entities(np.array(list(map(TAGS.index, tags))), np.array([len(tags)])).tolist()
        }

    named = set().union(*(entities(line["tags"], row) for row, line in enumerate(answers)))
    true = set().union(*(entities(line["ner_tags"], row) for row, line in enumerate(rows)))
    scores = f1(tagger, rows)
    assert scores["precision"] == pytest.approx(len(named & true) / len(named))
    assert scores["f1"] == pytest.approx(2 * len(named & true) / (len(named) + len(true)))
    assert scores["recall"] < 0.95


def test_every_form_of_a_file_gives_one_result(tagger):
    rows = tagged(30)
    rows[0]["ner_tags"][0] = "B-BAD"
    text = conll(rows)
    forms = {
        "tabs.conll": conll(rows, "\t").replace("\n\n", "\n\t\n"),
        "windows.conll": "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n",
        "2003.txt": "-DOCSTART- -X- -X- O\n\n" + conll(rows, " NN I-NP "),
        "comments.iob": "# text = a\n" + text.replace("\n\n", "\n\n\n# sent_id = 2\n"),
        "rows.jsonl": "".join(json.dumps(row) + "\n" for row in rows),
        "lists.csv": pd.DataFrame(rows).to_csv(),
        "arrays.csv": pd.DataFrame(rows).map(np.array).to_csv(index=False),
        "spaces.csv": pd.DataFrame(rows).map(" ".join).to_csv(index=False),
        "spaces.tsv": pd.DataFrame(rows).map(" ".join).to_csv(index=False, sep="\t"),
        "words.csv": pd.DataFrame(rows).explode(["tokens", "ner_tags"]).to_csv(index_label="sentence_id"),
    }
    expected = f1(tagger, rows)
    for name, content in forms.items():
        Path(name).write_bytes(content.encode())
        assert f1(tagger, name) == expected, name
    assert f1(tagger, ([row["tokens"] for row in rows], [row["ner_tags"] for row in rows])) == expected
    numbered = [row | {"ner_tags": [TAGS[::-1].index(tag) for tag in row["ner_tags"]]} for row in rows]
    assert f1(tagger, numbered, labels=TAGS[::-1]) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "a O\ngood\n", "line 2, has 1 columns"),
        ("a.conll", "a O\n\nthe O\nJo B-PER\n", "line 3: the tag 'B-PER' is not O or of the model's types GOOD, BAD"),
        ("a.conll", "1 a O\n2 good B-GOOD\n", "first column"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1 has 2 words and 1 tag"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": [0, 1]}', "the tags are numbers"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(tagger, name, content, message):
    Path(name).write_text(content)
    with pytest.raises(TuteeError, match=message):
        tutee.evaluate(tagger, name)


def test_documents_are_held_out_whole(tagger):
    rows = tagged(100)
    Path("a.conll").write_text("".join(f"-DOCSTART- O\n\n{conll(rows[n : n + 25])}\n" for n in range(0, 100, 25)))
    counts = tutee.distill(tagger, data="a.conll", student_layers=1, **QUICK | {"steps": 1}).report["rows"]
    assert counts["eval"] == 25 and counts["train"] % 25 == 0


def test_a_teacher_that_the_labels_contradict_is_not_used(tagger):
    swap = {"B-GOOD": "B-BAD", "I-GOOD": "I-BAD", "B-BAD": "B-GOOD", "I-BAD": "I-GOOD", "O": "O"}
    rows = [row | {"ner_tags": [swap[tag] for tag in row["ner_tags"]]} for row in tagged(200)]
    report = tutee.distill(tagger, data=rows, student_layers=2, **QUICK).report
    assert (report["teacher_weight"], report["delivered"]) == (0, "control")
    assert report["models"]["student"]["score"] > report["models"]["teacher"]["score"] + 0.3


def test_text_in_brackets_is_text(tagger):
    lines = tutee.predict(tagger, ["[1] so good [2]", '["a" so]'])
    assert [len(line["tokens"]) for line in lines] == [8, 6]


def test_a_run_names_unnamed_classes_and_its_columns_are_remembered(tagger):
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    model = AutoModelForTokenClassification.from_pretrained(tagger, id2label={n: f"LABEL_{n}" for n in range(5)})
    rows = [{"toks": row["tokens"], "gold": row["ner_tags"], "text": "other"} for row in tagged(60)]
    given = {"labels": TAGS, "text_column": "toks", "label_column": "gold", "student_layers": 2, **QUICK, "steps": 1}
    result = tutee.distill((model, AutoTokenizer.from_pretrained(tagger)), data=rows, **given)
    assert result.report["models"]["teacher"]["score"] > 0.7 and result.student.config.id2label[1] == TAGS[1]
    assert tutee.predict(result, rows)[0]["tokens"] == rows[0]["toks"]
    assert "f1" in f1(result, rows)
