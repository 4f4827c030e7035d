"""Embedding models and regressors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import sentences, text_model, tokenizer
from scipy import stats
from sentence_transformers import SentenceTransformer

import tutee
from tutee import TuteeError

QUICK = {"steps": 60, "learning_rate": 2e-3, "control": False, "quiet": True}


def texts(rows, seed=0):
    return sentences(rows, seed).text.tolist()


@pytest.mark.parametrize("student", ["shallow", "narrow", "another"])
def test_a_student_searches_the_teachers_index_with_its_prefixes(embedder, text_student, student):
    given = {"shallow": {"student_layers": 1}, "narrow": {"student_width": 16}, "another": {"student": text_student}}
    queries, passages = texts(40, seed=1), texts(300)
    held = pd.DataFrame({"query": queries})
    result = tutee.distill(embedder, data=passages, eval_data=held, out="out", **given[student], **QUICK)
    teacher, loaded = SentenceTransformer(embedder), SentenceTransformer("out")
    assert loaded.prompts == teacher.prompts and isinstance(result.student, SentenceTransformer)
    own, theirs = loaded.encode_query(queries), teacher.encode_query(queries)
    assert np.allclose(np.linalg.norm(own, axis=1), 1, atol=1e-5)
    index = teacher.encode_document(passages)
    nearest = [np.argsort(-vectors @ index.T)[:, :10] for vectors in (own, theirs)]
    recall = np.mean([len(set(a) & set(b)) / 10 for a, b in zip(*nearest, strict=True)])
    scores = result.report["models"]["student"]["scores"]
    assert scores["recall@10"] == pytest.approx(recall, abs=0.01) and recall > 0.25
    centre = index.mean(0)
    centred = [(vectors - centre) / np.linalg.norm(vectors - centre, axis=1)[:, None] for vectors in (own, theirs)]
    assert scores["cosine"] == pytest.approx((centred[0] * centred[1]).sum(1).mean(), abs=1e-4)
    assert np.allclose([line["embedding"] for line in tutee.predict("out", held)], own, atol=1e-5)
    assert np.allclose(result.student.encode_query(queries), own, atol=1e-5)


def test_scored_pairs_judge_and_their_texts_never_train(embedder):
    first, second = texts(50, seed=1), texts(50, seed=2)
    pairs = pd.DataFrame({"sentence1": first, "sentence2": second, "score": np.random.default_rng(0).random(50)})
    given = {
        "data": texts(100, seed=3) + first[:10],
        "eval_data": pairs,
        "query_prefix": "so ",
        "passage_prefix": "so ",
    }
    report = tutee.distill(embedder, student_layers=1, out="out", **given, **QUICK | {"steps": 3}).report
    assert (report["metric"], report["rows"]["overlapping"], report["rows"]["scored"]) == ("spearman", 10, 50)
    student = SentenceTransformer("out")
    assert student.prompts == {"query": "so ", "document": "so "}
    alike = (student.encode_query(first) * student.encode_query(second)).sum(1)
    assert report["models"]["student"]["score"] == pytest.approx(stats.spearmanr(alike, pairs.score)[0], abs=2e-3)
    assert tutee.evaluate("out", pairs)["models"]["student"]["score"] == pytest.approx(
        report["models"]["student"]["score"], abs=2e-3
    )
    held = tutee.distill(embedder, data=pairs, student_layers=1, quiet=True, steps=2, mixtures=20).report
    assert held["rows"]["scored"] * 4 == held["rows"]["eval"]


def test_a_file_in_a_subfolder_that_the_user_changed_is_not_replaced(embedder):
    given = {"data": texts(60), "student_layers": 1, "out": "out", **QUICK, "steps": 1}
    tutee.distill(embedder, **given)
    tutee.distill(embedder, overwrite=True, **given)
    Path("out/1_Pooling/config.json").write_text("mine")
    with pytest.raises(TuteeError, match=r"1_Pooling/config\.json"):
        tutee.distill(embedder, overwrite=True, **given)
    assert Path("out/1_Pooling/config.json").read_text() == "mine"


def test_options_that_do_nothing_for_vectors_are_refused(embedder):
    with pytest.raises(TuteeError, match="--temperature does nothing here"):
        tutee.distill(embedder, data=texts(30), temperature=2)
    with pytest.raises(TuteeError, match="give no spearman"):
        tutee.distill(embedder, data=texts(30), student_layers=1, metric="spearman", **QUICK)


@pytest.fixture(scope="module")
def reranker(text_teacher):
    """Its score is high where a text is positive."""
    from transformers import AutoModelForSequenceClassification

    classifier, model = AutoModelForSequenceClassification.from_pretrained(text_teacher), text_model("bert", 4, ["x"])
    weights = {
        name: w[1:] - w[:1] if name.startswith("classifier") else w for name, w in classifier.state_dict().items()
    }
    model.load_state_dict(weights)
    return model, tokenizer()


def ranked(rows=300):
    frame = sentences(rows)
    queries = [" ".join(["the"] * (1 + n // 5 % 6) + ["a"] * (n // 30)) for n in range(rows)]
    return pd.DataFrame({"query": queries, "passage": frame.text, "label": (frame.label == "positive") * 1})


def test_a_reranker_keeps_its_scale_and_its_ranking(reranker, text_student):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    rows = ranked()
    report = tutee.distill(reranker, text_student, data=rows, out="out", **QUICK | {"steps": 150}).report
    scores = report["models"]["student"]["scores"]
    assert (report["task"], report["metric"], report["rows"]["eval"] % 5) == ("text-regression", "spearman", 0)
    assert scores["pearson agreement"] > 0.8 and "same best" in scores and "rmse" not in scores
    own, theirs = ([line["score"] for line in tutee.predict(model, rows)] for model in ("out", reranker))
    assert np.std(own) == pytest.approx(np.std(theirs), rel=0.3)
    batch = AutoTokenizer.from_pretrained("out")(rows["query"][0], rows.passage[0], return_tensors="pt")
    with torch.no_grad():
        assert AutoModelForSequenceClassification.from_pretrained("out")(**batch).logits.item() == pytest.approx(
            own[0], abs=1e-4
        )


def test_a_regressor_that_ranks_backwards_is_not_used(reranker):
    rows = ranked().assign(label=lambda frame: 1 - frame.label)
    assert tutee.distill(reranker, data=rows, student_layers=1, **QUICK).report["teacher_weight"] == 0
    with pytest.raises(TuteeError, match="row 3: 'high' in the column of scores is not a plain number"):
        tutee.evaluate(reranker, rows.assign(label=[1, 0, None, "high"] * 75))


def test_few_relevant_passages_or_only_those_do_not_discredit_a_reranker(reranker):
    rows = ranked(1500)
    scores = np.array([line["score"] for line in tutee.predict(reranker, rows)])
    for labels, weight in ((1 * (scores >= np.quantile(scores, 0.99)), 0.5), (1, 1)):
        result = tutee.distill(reranker, data=rows.assign(label=labels), student_layers=1, **QUICK | {"steps": 1})
        assert result.report["teacher_weight"] == weight


@pytest.mark.parametrize("as_object", [False, True])
def test_a_rerankers_student_is_squashed_only_where_its_teacher_is(reranker, text_student, as_object):
    from sentence_transformers import CrossEncoder

    for part in reranker:
        part.save_pretrained("bare")
    teacher = CrossEncoder("bare", activation_fn=torch.nn.Identity())
    teacher.save("teacher")
    result = tutee.distill(
        teacher if as_object else "teacher", text_student, data=ranked(60), out="out", **QUICK | {"steps": 1}
    )
    assert isinstance(CrossEncoder("out").activation_fn, torch.nn.Identity)
    assert result.student.config.problem_type == reranker[0].config.problem_type


def test_queries_alone_are_enough_and_predict_agrees_with_evaluate(embedder):
    result = tutee.distill(embedder, data=pd.DataFrame({"query": texts(80)}), student_layers=1, **QUICK | {"steps": 2})
    assert result.report["metric"] == "recall@10"
    pairs = pd.DataFrame({"sentence1": texts(30, 1), "sentence2": texts(30, 2)})
    pairs["score"] = [line["similarity"] for line in tutee.predict(result, pairs)]
    assert tutee.evaluate(result, pairs)["models"]["student"]["score"] > 0.999


def test_scores_may_have_a_decimal_comma_and_gaps(reranker):
    rows = ranked(30).assign(label=np.linspace(0.1, 3, 30).round(2))
    rows.loc[3, "label"] = np.nan
    rows.to_csv("rows.csv", sep=";", decimal=",", na_rep="n/a")
    written, given = (tutee.evaluate(reranker, data)["models"]["student"]["scores"] for data in ("rows.csv", rows))
    assert written == given
