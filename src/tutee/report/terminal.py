"""A report or a study as plain text."""

from collections.abc import Sequence
from itertools import pairwise

from tutee.errors import counted
from tutee.report.figures import Figures, exit_table, milliseconds, points, row_counts, score, span, unit
from tutee.report.spending import spent
from tutee.report.styles import style_of

ARMS = {
    "no_teacher": "no teacher",
    "labelled": "teacher on the labelled rows",
    "all": "teacher on all rows",
    "mixtures": "teacher on all rows and mixtures",
}


def _table(rows: Sequence[Sequence[str]], left: int = 2) -> str:
    """The first `left` columns align left, the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligned = (
        [cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row)] for row in rows
    )
    return "\n".join("   ".join(row).rstrip() for row in aligned)


def report_text(report: Figures) -> str:
    return "\n\n".join(
        [
            _table(style_of(report).model_table(report)),
            *([_table(exit_table(report))] if "exits" in report else []),
            "\n".join(report["verdict"]),
            row_counts(report),
        ]
    )


def export_text(export: Figures) -> str:
    if export["format"] == "gguf":
        return (
            f"{export['file']} has {export['bytes']['gguf'] / 1e6:,.1f} MB. Its weights choose the model's own token "
            f"at {score(export['agreement'])} of {export['tokens']:,} places."
        )
    names = {"torch": "torch", "onnx": "ONNX" + " int8" * export["int8"]}
    rows = [
        [name, f"{export['bytes'][key] / 1e6:,.3g} MB", milliseconds(export["latency_ms"][key])]
        for key, name in names.items()
    ]
    return (
        f"{_table([['', 'size', 'latency'], *rows], 1)}\n\n"
        f"In ONNX Runtime, {export['file']} agrees with the model on {export['rows']:,} rows "
        f"({export['measure']}: {score(export['agreement'])}; "
        f"outputs differ by at most {export['largest_difference']:.2g})."
    )


def funnel_text(funnel: Figures) -> str:
    left, rows = funnel["made"], [["", "rejected", "left"], ["made", "", f"{funnel['made']:,}"]]
    for reason, count in funnel["rejected"].items():
        left -= count
        rows.append([reason, f"{count:,}", f"{left:,}"])
    wrote = (
        f"Wrote {counted(funnel['kept'], 'row')} to {funnel['file']}, and the rejected to {funnel['rejected_file']}."
    )
    sentences = [funnel["ending"], spent(funnel), funnel["file"] and wrote]
    return "\n\n".join([_table(rows, 1), "\n".join(filter(None, sentences))]).strip("\n")


def study_text(study: Figures) -> str:
    metric = study["metric"]

    def seeds(summary: Figures) -> list[str]:
        return [score(summary["mean"], metric), " ".join(points(value, metric) for value in summary["scores"])]

    names = ARMS | ({"no_teacher": "no teacher (cut, not distilled)"} if study["cut"] else {})
    header = [metric, "seeds " + " ".join(map(str, study["seeds"]))]
    arms = [[names[name], *seeds(arm)] for name, arm in study["arms"].items()]
    parts = [_table([["", *header], ["teacher", score(study["teacher"], metric), ""], *arms], 3)]
    gains = {name: _gain(name, gain, metric) for name, gain in study["gains"].items()}
    if study["rows"]["labelled"] == study["rows"]["train"]:
        gains["unlabelled_data"] = "Every training row has a label, so no gain can come from unlabelled data."
    parts.append("\n".join([*gains.values(), study["teacher_check"]["reason"]]))
    for name, sweep in study["sweeps"].items():
        control = ["no teacher"] * (name == "labels")
        rows = [
            [
                str(p["value"]),
                f"{p['teacher_weight']:g}",
                *seeds(p),
                *(score(p["no_teacher"]["mean"], metric) for _ in control),
            ]
            for p in sweep
        ]
        parts.append(_table([[name.replace("_", " "), "weight", *header, *control], *rows], 5))
    balance = study["gradient_balance"]
    steps = [
        f"{k:.2f} from T = {a:g} to {b:g}"
        for k, (a, b) in zip(balance["exponents"], pairwise(balance["temperatures"]), strict=True)
    ]
    columns = {
        "temperature": "temperatures",
        "pull against T = 1": "overcompensation",
        "pull against the labels": "pull_ratios",
    }
    parts.append(_table([[name, *(f"{value:.3g}" for value in balance[key])] for name, key in columns.items()], 1))
    return "\n\n".join(parts) + f"\nThe divergence's gradient falls as T to the power of minus {', '.join(steps)}."


def _gain(name: str, gain: Figures, metric: str) -> str:
    text = f"From {name.replace('_', ' ')}: {points(gain['mean'], metric)}{unit(metric)}"
    if gain["interval"] is None:
        return f"{text}."
    unclear = ", no clear difference" * (gain["interval"][0] <= 0 <= gain["interval"][1])
    return f"{text} ({span(gain['interval'], metric)} over seeds){unclear}."
