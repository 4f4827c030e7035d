"""The report as one HTML file that runs no script and fetches nothing."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from tutee.errors import counted, printable, shorten
from tutee.options import DIFFUSION
from tutee.report import encoders, figures, language
from tutee.report.charts import Axis, Chart, Series, axis, chart, loss_axis
from tutee.report.figures import Figures, is_share, points, score, span, unit
from tutee.report.styles import style_of

LABEL_ROOM = 0.72
"""The share of a whisker's row that lies above it."""


class Model(NamedTuple):
    name: str
    """As the reader sees it."""
    role: str
    """Its key in the report, and its colour."""
    figures: Figures
    judged: bool
    """False for a teacher whose own answers are the reference, since it scores perfectly by definition."""


class Whisker(NamedTuple):
    style: str
    label: str
    value: float
    interval: Sequence[float]


def render_page(report: Figures) -> str:
    roles = {id(own): role for role, own in report["models"].items()}
    by_teacher = report["reference"] == "teacher" and report["metric"] not in language.LIKELIHOODS
    by_teacher, style = by_teacher or report["task"] == DIFFUSION, style_of(report)
    models = [
        Model(name, roles[id(own)], own, roles[id(own)] != "teacher" or not by_teacher)
        for name, own in style.shown_models(report).items()
    ]
    judged = [model for model in models if model.judged]
    training = report.get("training") or {}
    shared = {
        "report": report,
        "metric": report["metric"],
        "models": models,
        "scores": _scores(report, judged),
        "differences": _differences(report),
        "learning": [(m, training[m.role], _learning(report, m)) for m in models if m.role in training],
    }
    if style.template != "classifier":
        return _template(style.template).render(shared, words=style.words)
    return _template("classifier").render(
        shared,
        by_labels=report["reference"] == "labels",
        subject="control" if report.get("delivered") == "control" else "student",
        exit_table=figures.exit_table,
        hand_over=_hand_over(report),
        calibration=[(model, _calibration(report, model)) for model in judged],
        classes=_classes_worst_first(report),
    )


@cache
def _template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("tutee.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = (score, points, span, figures.count, figures.milliseconds, figures.row_counts, counted, shorten)
    environment.filters |= {function.__name__: function for function in formats}
    style = (files("tutee.report") / "templates/page.css").read_text(encoding="utf-8")
    # The policy admits this one style sheet by its hash, so a `style` attribute would have no effect.
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return environment.get_template(f"{name}.html.j2", globals={"style": Markup(style), "style_hash": style_hash})


def _whiskers(title: str, x: Axis, rows: Sequence[Whisker], *beneath: Series) -> Chart:
    series = [
        Series(f"{style} whisker", line=[(bound, y) for bound in interval], dots=[(value, y)], label=label)
        for y, (style, label, value, interval) in enumerate(rows)
    ]
    return chart(title, x, Axis(len(rows) - LABEL_ROOM, -LABEL_ROOM), [*beneath, *series])


def _scores(report: Figures, models: Sequence[Model]) -> Chart:
    metric = report["metric"]
    rows = [
        Whisker(role, f"{name}: {score(own['score'], metric)}", own["score"], own["interval"])
        for name, role, own, _ in models
    ]
    x = axis((value for row in rows for value in (row.value, *row.interval)), percent=is_share(metric))
    return _whiskers(f"Scores in {(encoders.NAMES | language.NAMES).get(metric, metric)}, with 95% intervals", x, rows)


def _differences(report: Figures) -> Chart | None:
    metric, delivered = report["metric"], report.get("delivered") or "student"
    names = {
        "student_minus_teacher": f"{delivered} − teacher",
        "distilled_minus_control": f"{'student' if delivered == 'student' else 'distilled'} − control",
    }
    size = 100 if is_share(metric) else 1
    rows = []
    for key, gap in report["differences"].items():
        value = f"{'+' * (gap['value'] > 0)}{points(gap['value'], metric)}{unit(metric)}"
        finding = "" if gap["clear"] else ", no clear difference"
        label = f"{names[key]}: {value} ({span(gap['interval'], metric)}){finding}"
        style = "clear" if gap["clear"] else "unclear"
        rows.append(Whisker(style, label, size * gap["value"], [size * bound for bound in gap["interval"]]))
    if not rows:
        return None
    x = axis([0, *(value for row in rows for value in (row.value, *row.interval))])
    zero = Series("guide", line=[(0, -LABEL_ROOM), (0, len(rows) - LABEL_ROOM)])
    return _whiskers("Paired differences, with 95% intervals", x, rows, zero)


def _hand_over(report: Figures) -> Chart | None:
    pair, metric = report.get("hand_over"), report["metric"]
    if not pair:
        return None
    series = [Series("student", "the pair", [(point["share"], point["score"]) for point in pair["curve"]])]
    if report["reference"] == "labels":
        alone = report["models"]["teacher"]["score"]
        series.insert(0, Series("teacher guide", "the teacher alone", [(0, alone), (1, alone)]))
    if pair["threshold"] is not None:
        series.append(Series("chosen", "at the threshold", dots=[(pair["share"], pair["score"])]))
    x = axis([0, 1], "share of rows sent to the teacher", percent=True)
    y = axis((value for own in series for _, value in (*own.line, *own.dots)), percent=is_share(metric))
    return chart(f"The pair's {metric}", x, y, series)


def _learning(report: Figures, model: Model) -> list[Chart]:
    history = report["training"][model.role]
    scored = any(point["score"] is not None for point in history["validations"])
    curves = [("Training", "losses", "loss"), ("Validation", "validations", "score" if scored else "loss")]
    x, kept, charts = axis([0, history["steps"]], "step", whole=True), history["best_step"], []
    for rows, log, key in curves:
        line = [(point["step"], point[key]) for point in history[log] if point[key] is not None]
        if not line:
            continue
        values = [value for _, value in line]
        y = loss_axis(values) if key == "loss" else axis(values, percent=is_share(report["metric"]))
        series = [
            Series("guide", line=[(kept, y.low), (kept, y.high)]),
            Series(model.role, line=line, dots=line if len(line) == 1 else ()),
            Series("chosen", dots=[point for point in line if point[0] == kept]),
        ]
        charts.append(chart(f"{rows} {key}", x, y, series))
    return charts


def _calibration(report: Figures, model: Model) -> Chart:
    own = model.figures["calibration"]
    bins = [(part["confidence"], part["accuracy"]) for part in own["bins"]]
    total = sum(part["rows"] for part in own["bins"])
    radii = [round(2.5 + 7 * (part["rows"] / total) ** 0.5, 1) for part in own["bins"]]
    right = "right" if report["reference"] == "labels" else "agreeing"
    series = [Series("guide", line=[(0, 0), (1, 1)]), Series(f"{model.role} thin", "", bins, bins, radii)]
    x, y = axis([0, 1], "confidence", percent=True), axis([0, 1], percent=True)
    return chart(f"Share {right}; error {score(own['error'])}", x, y, series)


def _classes_worst_first(report: Figures) -> list[int]:
    """By the delivered model's F1, then by size. Classes without an F1 come last."""
    f1 = report["models"]["student"]["per_class"]["f1"]
    return sorted(range(len(f1)), key=lambda i: (f1[i] is None, f1[i] or 0, -report["support"][i]))
