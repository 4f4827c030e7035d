import threading

import pytest

from tutee.teachers.budget import Budget

PRICES = {"input_price": 1e6, "output_price": 3e6}
MOST = (4, 2)  # which costs 10


def test_a_request_is_charged_its_most_until_its_use_is_known():
    budget = Budget(max_cost=100, **PRICES)
    assert budget.affords(MOST) == 10
    for used in ((2, 1), None):
        assert budget.reserve(MOST)
        budget.settle(MOST, used)
    assert budget.figures()["cost"] == 5 + 10
    assert budget.requests_left() == pytest.approx(85 / 7.5)


def test_a_request_that_could_pass_the_limit_is_not_sent_and_nor_is_any_later_one():
    budget = Budget(max_cost=9, **PRICES)
    assert [budget.reserve(MOST), budget.reserve((1, 0))] == [False, False]
    assert budget.figures()["requests"] == 0


def test_a_request_waits_for_what_one_in_flight_gives_back():
    budget = Budget(max_cost=15, **PRICES)
    assert budget.reserve(MOST)
    threading.Timer(0.05, budget.settle, [MOST, (2, 1)]).start()
    assert budget.reserve(MOST)


def test_a_torn_line_of_the_ledger_costs_only_itself(tmp_path):
    (ledger := tmp_path / "spent").write_text("\n[1, 4, 2]\n[0, -2\n[1, 4, 2]")
    assert Budget(**PRICES, ledger=ledger).figures()["cost"] == 20
