"""Real chat and NLI models as teachers."""

import pytest

import tutee

pytestmark = pytest.mark.real
REVIEWS = {
    "A wonderful film.": "positive",
    "I loved it.": "positive",
    "Dull and far too long.": "negative",
    "Awful.": "negative",
}


@pytest.mark.parametrize("teacher", ["facebook/bart-large-mnli", "google/flan-t5-base"])
def test_it_tells_praise_from_blame(teacher, text_student):
    given = {"labels": "negative,positive", "instruction": "What is the sentiment?", "steps": 1}
    data, held = ["Fine.", "Poor acting.", "It is great."], (list(REVIEWS), list(REVIEWS.values()))
    assert (
        tutee.distill(teacher, text_student, data=data, eval_data=held, **given).report["models"]["teacher"]["score"]
        == 1
    )


def test_a_local_judge_scores_every_row():
    rows = [{"prompt": "What is the capital of France?", "completion": text} for text in ("Paris.", "Blue seven the.")]
    funnel = tutee.synthesize(data=rows, judge="google/flan-t5-base", min_score=5)
    assert funnel["rejected"] == {"judge": 2}
    assert all(1 <= float(row["detail"].split()[-1]) < 5 for row in funnel["rejected_rows"])
