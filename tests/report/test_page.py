import base64
import copy
import hashlib
import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from torch import nn

import tutee
from tutee.report.charts import axis, loss_axis
from tutee.report.figures import score
from tutee.report.page import render_page

HOSTILE = '</title></svg><script>alert(1)</script><img src="x.png">&amp;{{ 7 * 7 }}'
TRAINING_SECTIONS = {"teacher-check", "learning"}


class Page(HTMLParser):
    """A page's elements, and its text by section."""

    def __init__(self, report):
        super().__init__()
        self.source, self.elements, self.section, self.raw = render_page(report), [], "head", {}
        self.feed(self.source)
        self.text = {name: " ".join(text.split()) for name, text in self.raw.items()}

    def handle_starttag(self, tag, attrs):
        self.section = dict(attrs).get("id", tag) if tag in ("section", "header") else self.section
        self.elements.append((self.section, tag, dict(attrs)))
        self.handle_data(" " * (tag in ("td", "th", "small", "li")))

    def handle_data(self, data):
        self.raw[self.section] = self.raw.get(self.section, "") + data

    def find(self, tag, section=None):
        return [attrs for where, name, attrs in self.elements if name == tag and section in (None, where)]

    def places(self):
        dots = [dot[key].rstrip("%") for dot in self.find("circle") for key in ("cx", "cy")]
        lines = [value for line in self.find("polyline") for value in re.split("[ ,]", line["points"])]
        return [float(value) for value in dots + lines]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """A teacher, rows, labels of which some are wrong, and the options that every run shares."""
    teacher = nn.Linear(3, 3, bias=False)
    teacher.weight.data = 8 * torch.eye(3)
    x = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
    y = x.argmax(1)
    y[::15] = (y[::15] + 1) % 3
    return teacher, x, y, {"cache_dir": tmp_path_factory.mktemp("cache"), "quiet": True}


def distil(task, data, **options):
    teacher, _, _, shared = task
    torch.manual_seed(0)
    return tutee.distill(teacher, nn.Linear(3, 3), data=data, steps=30, mixtures=0, **shared, **options)


@pytest.fixture(scope="module")
def result(task):
    _, x, y, _ = task
    held = {"validation_data": (x[150:200], y[150:200]), "eval_data": (x[200:], y[200:])}
    return distil(task, (x[:150], y[:150]), teacher_weight=0.5, **held)


@pytest.fixture
def report(result):
    """A copy to change, as it is read from report.json."""
    return json.loads(json.dumps(result.report))


def test_sections_come_in_order_under_the_verdict(result):
    page = Page(result.report)
    assert list(page.text)[2:] == [
        *["models", "teacher-check", "hand-over", "learning", "calibration", "classes"],
        *["disagreements", "disputed", "run"],
    ]
    assert page.text["header"].endswith(" ".join(result.report["verdict"]))
    for model in result.report["models"].values():
        assert score(model["score"]) in page.text["models"]
    assert f"commonest answer scores {score(result.report['baseline'])}" in page.text["models"]
    assert all(0 <= place <= 100 for place in page.places())


def test_the_saved_report_gives_the_same_page(result, report):
    assert render_page(report) == render_page(result.report)


def test_the_policy_admits_only_the_style_sheet(report):
    page = Page(report)
    style = re.search("<style>(.*)</style>", page.source, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    (policy,) = (meta["content"] for meta in page.find("meta") if "http-equiv" in meta)
    assert policy.startswith(f"default-src 'none'; style-src 'sha256-{digest}';")
    assert not page.find("script")
    assert not {name for _, _, attrs in page.elements for name in attrs} & {"src", "href", "style"}


def test_users_text_stays_text(report):
    tags = [tag for _, tag, _ in Page(report).elements]
    report["classes"][0] = report["models"]["student"]["name"] = report["verdict"][0] = HOSTILE
    report["metric"] = report["teacher_check"]["reason"] = report["device"] = HOSTILE
    report["disagreements"][0] |= {"place": HOSTILE, "label": HOSTILE + "\x1b"}
    page = Page(report)
    for section in ("header", "models", "teacher-check", "hand-over", "classes", "disagreements", "run"):
        assert HOSTILE in page.text[section]
    assert {tag for _, tag, _ in page.elements} == set(tags)
    assert "\x1b" not in page.source


def test_only_a_difference_whose_interval_holds_zero_is_called_unclear(report):
    report["differences"] = {
        "student_minus_teacher": {"value": -0.01, "interval": [-0.03, 0.01], "clear": False},
        "distilled_minus_control": {"value": 0.05, "interval": [0.02, 0.08], "clear": True},
    }
    text = Page(report).text["models"]
    assert "student − teacher: -1.0 points (-3.0 to 1.0), no clear difference" in text
    assert "student − control: +5.0 points (2.0 to 8.0)" in text
    assert text.count("no clear difference") == 1


def test_a_delivered_control_is_shown_once(task):
    _, x, y, _ = task
    page = Page(distil(task, (x, y), teacher_weight=0).report)
    assert page.text["learning"].count("kept step") == 1
    assert "control, delivered" in page.text["models"]
    assert "student" not in page.text["calibration"] + page.text["learning"] + page.text["classes"]


def test_a_rejected_student_stands_beside_a_cut_control(report):
    for part in (report["models"], report["training"]):
        part |= {"distilled": part["student"], "student": copy.deepcopy(part["control"])}
    page = Page(report | {"delivered": "control", "cut": True})
    assert "distilled − control" in page.text["models"]
    assert "control − teacher" in page.text["models"]
    assert "control (cut, not distilled), delivered kept step" in page.text["learning"]
    assert page.text["learning"].count("kept step") == 2


def test_the_chosen_trial_is_marked(report):
    trials = [{"weight": weight, "score": 0.8, "brier": 0.25, "rows": 40} for weight in (0, 0.5, 0.9)]
    report["teacher_check"]["trials"] = trials
    assert re.findall(r"(\S+) chosen", Page(report).text["teacher-check"]) == ["0.5"]


def test_without_labels_the_teacher_has_no_score(task):
    page = Page(distil(task, task[1]).report)
    assert "every score is agreement with the teacher" in page.text["models"]
    assert " agreement - " in page.text["models"]
    assert "macro-f1 agreement - " in page.text["models"]
    assert len(page.find("circle", "models")) == len(page.find("figure", "calibration")) == 1
    assert "teacher's F1" not in page.text["classes"]
    assert "disputed" not in page.text


def test_one_row_without_a_teacher(task, result):
    _, x, y, shared = task
    page = Page(tutee.evaluate(result, (x[:1], y[:1]), **shared))
    assert list(page.text)[2:] == ["models", "calibration", "classes", "run"]
    assert "1 evaluation row." in page.text["models"]
    assert all(0 <= place <= 100 for place in page.places())


def test_a_custom_metric_keeps_its_scale(task, result):
    def profit(labels, predictions):
        return 1000 * float((labels == predictions).mean()) - 2000

    teacher, x, y, shared = task
    report = tutee.evaluate(result, (x, y), teacher, metric=profit, **shared)
    page = Page(report)
    assert f"teacher: {report['models']['teacher']['score']:.4g}" in page.text["models"]
    assert "points" not in page.text["models"]
    assert not TRAINING_SECTIONS & set(page.text)
    assert all(0 <= place <= 100 for place in page.places())


def test_multi_label_answers_are_lists_of_names(task):
    x = task[1]
    options = {"multi_label": True, "labels": ["red", "green", "blue"], "teacher_weight": 0.5}
    report = distil(task, (x, (x > 0.2).astype(int)), **options).report
    report["disagreements"][0] |= {"label": ["red", "blue"], "teacher": {"label": [], "confidence": 0.5}}
    assert "red, blue no class (50.0%)" in Page(report).text["disagreements"]


def test_without_a_threshold_the_command_asks_for_one(report):
    assert len(Page(report).find("circle", "hand-over")) == 1
    report["hand_over"] |= {"threshold": None, "share": None, "score": None}
    page = Page(report)
    assert "--fallback TEACHER --threshold" in page.text["hand-over"]
    assert not page.find("circle", "hand-over")


def test_unknown_costs_and_flat_curves(report):
    report["models"]["teacher"] |= {"parameters": None, "bytes": None, "latency_ms": None}
    for point in report["training"]["student"]["validations"]:
        point |= {"score": None, "loss": 0.0}
    page = Page(report)
    assert re.search("parameters - .* size - .* latency - ", page.text["models"])
    assert "Validation loss" in page.text["learning"]
    assert all(0 <= place <= 100 for place in page.places())


def test_many_classes_fold_away_after_the_worst(report):
    f1 = [None, *np.linspace(1, 0, 999).tolist()]
    report |= {"classes": [f"c{i}" for i in range(1000)], "support": [1] * 1000}
    for model in report["models"].values():
        model["per_class"] = dict.fromkeys(("precision", "recall", "f1"), f1)
    shown, folded = Page(report).text["classes"].split("990 more classes")
    assert re.findall(r"c(\d+)", shown) == [str(i) for i in range(999, 989, -1)]
    assert re.findall(r"c(\d+)", folded)[-2:] == ["1", "0"]


@pytest.mark.parametrize("percent", [False, True])
@pytest.mark.parametrize(
    "values", [[0], [1, 1], [-3, -3], [0.1 + 0.2, 0.3], [0.9651, 0.9677], [-4e9, 7e9], [1e-9, 3e-9]]
)
def test_an_axis_holds_its_values_between_a_few_distinct_ticks(values, percent):
    drawn = axis([*values, float("nan")], percent=percent)
    assert all(0 <= drawn.place(value) <= 100 for value in values)
    assert 2 <= len({text for _, text in drawn.ticks}) == len(drawn.ticks) <= 6


def test_a_loss_axis_is_logarithmic_only_for_positive_values_far_apart():
    assert loss_axis([0.01, 100]).place(1) == 50
    assert loss_axis([0, 100]).place(50) == loss_axis([25, 75]).place(50) == 50
