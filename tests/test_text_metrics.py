import numpy as np
import pytest
import sacrebleu

from tutee.tallies import difference, perplexity
from tutee.text_metrics import answer_tallies, exact_match, rouge_l


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("the cat sat on the mat", "The cat was on a mat.", 4 / 6),
        ("a b a b", "b a", 2 * 2 / 6),
        ("東京は寒い", "東京は暑い", 4 / 5),
        ("über", "uber", 0),
        ("", "a", 0),
    ],
)
def test_rouge_l(answer, reference, expected):
    assert rouge_l(answer, reference) == pytest.approx(expected)


def test_exact_match_forgives_only_case_spaces_and_a_full_stop():
    assert [exact_match(answer, "It is 1.5") for answer in (" it  is 1.5.", "It is 15")] == [1, 0]


def test_bleu_and_chrf_are_sacrebleus_over_the_corpus():
    answers, references = (
        ["ein Mann geht über die Straße", "zwei Hunde"],
        ["ein Mann geht über eine Straße", "zwei Hunde spielen"],
    )
    tallies = answer_tallies(answers, references)
    assert tallies["bleu"].score == pytest.approx(sacrebleu.corpus_bleu(answers, [references]).score)
    assert tallies["chrf"].score == pytest.approx(sacrebleu.corpus_chrf(answers, [references]).score)


def test_perplexity_weighs_tokens_and_differences_are_paired():
    tokens = np.random.default_rng(0).integers(1, 50, 200)
    nats = tokens * np.random.default_rng(1).uniform(0, 4, 200)
    first, second = perplexity(nats, tokens), perplexity(1.01 * nats, tokens)
    assert first.score == pytest.approx(np.exp(nats.sum() / tokens.sum()))
    assert first.interval()[0] < second.score < first.interval()[1] and difference(first, second)["clear"]
    assert not difference(perplexity(nats[:3], tokens[:3]), perplexity(2 * nats[:3], tokens[:3]))["clear"]


def test_no_exact_match_in_a_few_rows_leaves_room_for_some():
    assert answer_tallies(["a"] * 10, ["b"] * 10)["exact-match"].interval()[1] > 0.25
