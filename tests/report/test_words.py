import pytest
from helpers import QUICK, blobs

import tutee
from tutee.report import Report, model_card
from tutee.report.verdict import verdict

HOSTILE = ["<script>alert(1)</script>", "[x](http://example.test)", "a|b\n# c", "\x1b[2J"]


@pytest.fixture
def report(teacher):
    x, y = blobs(300)
    return tutee.distill(
        teacher, data=(x, (y + 1) % 4), labels=HOSTILE, **QUICK | {"control": True, "teacher_weight": 0.5}
    ).report


def test_class_names_stay_text_in_the_model_card(report):
    card = model_card(report, "")
    assert "&lt;script&gt;" in card
    assert not any(markup in card for markup in ("<script", "[x](", "http://", "\n# c", "\x1b"))


@pytest.mark.parametrize(
    ("value", "interval", "words"),
    [
        (0.02, [-0.01, 0.05], "no clear difference between distilling and training"),
        (0.02, [0.01, 0.05], "added 2.0 points (1.0 to 5.0)"),
        (-0.02, [-0.05, -0.01], "cost 2.0 points (1.0 to 5.0)"),
    ],
)
def test_a_gain_is_claimed_only_where_the_interval_excludes_zero(report, value, interval, words):
    report["differences"]["distilled_minus_control"] = {
        "value": value,
        "interval": interval,
        "clear": interval[0] * interval[1] > 0,
    }
    assert words in " ".join(verdict(report))


def test_a_slower_student_is_called_slower(report):
    report["models"]["teacher"]["latency_ms"], report["models"]["student"]["latency_ms"] = 1.0, 2.0
    assert "2.0 times slower" in str(Report.with_verdict({k: v for k, v in report.items() if k != "verdict"}))
