"""Real chat and NLI models as teachers."""

import pytest

import tutee

pytestmark = pytest.mark.real
TICKETS = {
    "Please give me my money back.": "refund",
    "I was charged twice and want a refund.": "refund",
    "My parcel has not been delivered yet.": "delivery",
    "When will the courier bring my order?": "delivery",
}


@pytest.mark.parametrize(
    "teacher", ["facebook/bart-large-mnli", "google/flan-t5-base", "HuggingFaceTB/SmolLM2-360M-Instruct"]
)
def test_it_routes_tickets(teacher, text_student):
    given = {"labels": "refund,delivery", "instruction": "What is this ticket about?", "steps": 1}
    data, held = ["Where is my box?", "Return my payment.", "It is late."], (list(TICKETS), list(TICKETS.values()))
    assert (
        tutee.distill(teacher, text_student, data=data, eval_data=held, **given).report["models"]["teacher"]["score"]
        >= 0.75
    )


def test_a_local_judge_scores_every_row():
    rows = [{"prompt": "What is the capital of France?", "completion": text} for text in ("Paris.", "Blue seven the.")]
    funnel = tutee.synthesize(data=rows, judge="google/flan-t5-base", min_score=5)
    assert funnel["rejected"] == {"judge": 2}
    assert all(1 <= float(row["detail"].split()[-1]) < 5 for row in funnel["rejected_rows"])
