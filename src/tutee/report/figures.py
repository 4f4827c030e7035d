"""How figures read, alike in the terminal, on the page and in the model card."""

from collections.abc import Mapping, Sequence
from typing import Any

from tutee.options import DIFFUSION, LANGUAGE_MODELS, METRICS

Figures = Mapping[str, Any]

AGREEMENTS = {
    "agreement",
    "f1 agreement",
    "spearman agreement",
    "pearson agreement",
    "same best",
    "recall@10",
    "cosine",
}
"""An encoder's scores that are against the teacher, not against labels."""
SHARES = (
    *METRICS,
    "agreement",
    "rouge-l",
    "exact-match",
    "f1",
    "precision",
    "recall",
    "recall@10",
    "same best",
    "k-NN",
    "linear probe",
)


def is_language(report: Figures) -> bool:
    return report["task"] in LANGUAGE_MODELS


def is_share(metric: str) -> bool:
    """A user's own metric may have any scale, and is not shown as a percentage."""
    return metric.removesuffix(" agreement") in SHARES


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def score(value: float | None, metric: str = "accuracy") -> str:
    return "-" if value is None else f"{value:.1%}" if is_share(metric) else points(value, metric)


def points(value: float, metric: str = "accuracy") -> str:
    """A score or a difference without its unit."""
    if metric.startswith(("spearman", "pearson", "cosine")):
        return f"{round(value, 3) + 0.0:.3f}"
    return f"{round(100 * value, 1) + 0.0:.1f}" if is_share(metric) else _number(value)


def unit(metric: str) -> str:
    return " points" if is_share(metric) else ""


def span(interval: Sequence[float], metric: str = "accuracy") -> str:
    return f"{points(interval[0], metric)} to {points(interval[1], metric)}"


def interval_text(model: Figures, metric: str) -> str:
    interval = span(model["interval"], metric).replace(" to ", "-" if is_share(metric) else " to ")
    return f"{score(model['score'], metric)} ({interval})"


def count(value: int | None) -> str:
    if value is None:
        return "-"
    return next(
        (f"{value / size:.1f}{mark}" for size, mark in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= size),
        str(value),
    )


def milliseconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f} ms" if value >= 1 else f"{value:.2g} ms"


def shown_models(report: Figures) -> dict[str, Figures]:
    """The models by the name that a reader sees. A delivered control is one model, shown once."""
    models = report["models"]
    control = "control (cut, not distilled)" if report.get("cut") else "control"
    if report.get("delivered") == "control":
        named = {
            "teacher": models["teacher"],
            "distilled": models.get("distilled"),
            f"{control}, delivered": models["control"],
        }
    else:
        named = {"teacher": models["teacher"], "student": models["student"], control: models["control"]}
    return {name: model for name, model in named.items() if model}


def model_table(report: Figures) -> list[list[str]]:
    """A header and a row for each model."""
    metric, by_labels = report["metric"], report["reference"] == "labels"
    agrees = bool(report["models"]["teacher"]) and metric != "agreement"
    table = [["", metric, *["agrees"] * agrees, "parameters", "latency"]]
    for name, model in shown_models(report).items():
        scored = interval_text(model, metric) if by_labels or name != "teacher" else "-"
        table.append(
            [
                name,
                scored,
                *[score(model["agreement"])] * agrees,
                count(model["parameters"]),
                milliseconds(model["latency_ms"]),
            ]
        )
    return table


def exit_table(report: Figures) -> list[list[str]]:
    rows = [
        [
            f"{own['blocks']}{', chosen' * own['chosen']}",
            interval_text(own, report["metric"]),
            count(own["parameters"]),
            milliseconds(own["latency_ms"]),
        ]
        for own in report["exits"]
    ]
    return [["exit after block", report["metric"], "parameters", "latency"], *rows]


def row_counts(report: Figures) -> str:
    rows = report["rows"]
    if report["task"] == DIFFUSION:
        return f"Samples: {rows['train']:,} for training, {rows['eval']:,} drawn for evaluation."
    known = f" ({rows['labelled']:,} {'with answers' if is_language(report) else 'labelled'})"
    known = "" if is_language(report) and rows["labelled"] == rows["train"] else known
    parts = [f"{rows['train']:,} for training{known}"] if rows["train"] else []
    names = {
        "mixtures": "mixed from them",
        "validation": "for validation",
        "eval": "held out for evaluation" if report.get("held_out") else "for evaluation",
        "skipped": "skipped",
        "truncated": "truncated",
        "overlapping": "left out for overlap",
    }
    return (
        "Rows: " + ", ".join([*parts, *(f"{rows[key]:,} {name}" for key, name in names.items() if rows.get(key))]) + "."
    )
