"""A language model's report in words and tables. A difference whose interval holds zero is no gain or loss."""

from tutee.errors import counted
from tutee.options import TEXT_METRICS
from tutee.report.figures import Figures, count, interval_text, milliseconds, score, shown_models, span, unit
from tutee.report.spending import left_out, spent
from tutee.report.verdict import delivery, few_rows, gap, speed, teacher_check, unchanged, unclear

LIKELIHOODS, ANSWERS = TEXT_METRICS[:2], TEXT_METRICS[2:]
NAMES = {"bits-per-byte": "bits per byte", "kl": "KL", "agreement": "agrees", "rouge-l": "ROUGE-L", "bleu": "BLEU"}
NAMES |= {"chrf": "chrF", "exact-match": "exact match", "perplexity": "perplexity"}


def name_of(report: Figures, metric: str) -> str:
    return "masked-token " * (report["task"] == "masked-lm" and metric == "perplexity") + NAMES[metric]


def shown_metrics(report: Figures) -> list[str]:
    """The headline first. Perplexities count tokens, so under different tokenizers they are not set side by side."""
    known = report["models"]["student"]["scores"].keys() - ({"perplexity"} if not report["shared_tokenizer"] else set())
    return [
        name for name in dict.fromkeys([report["metric"], *LIKELIHOODS, "kl", "agreement", *ANSWERS]) if name in known
    ]


def own_score(report: Figures, model: Figures, metric: str) -> float | None:
    """None where a model has none, or is scored against its own answers."""
    is_reference = model is report["models"]["teacher"] and report["reference"] == "teacher" and metric in ANSWERS
    return None if is_reference else model["scores"].get(metric)


def model_table(report: Figures) -> list[list[str]]:
    """A header and a row for each model. Of the scores of answers it has only the headline or ROUGE-L."""
    first, *others = shown_metrics(report)
    others = [name for name in others if name not in ANSWERS or (name == "rouge-l" and first not in ANSWERS)]
    masked = report["task"] == "masked-lm"
    table = [
        ["", *(name_of(report, name) for name in (first, *others)), "parameters", "latency" if masked else "tokens/s"]
    ]
    for name, model in shown_models(report).items():
        headline = "-" if own_score(report, model, first) is None else interval_text(model, first)
        pace = milliseconds(model["latency_ms"]) if masked else f"{model['tokens_per_second']:,.1f}"
        cells = (score(own_score(report, model, other), other) for other in others)
        table.append([name, headline, *cells, count(model["parameters"]), pace])
    return table


def verdict(report: Figures) -> list[str]:
    parts = (
        delivery,
        unchanged,
        _quality,
        _against_teacher,
        _against_control,
        _blank,
        _unfinished,
        teacher_check,
        _method,
        left_out,
        spent,
        _few_rows,
    )
    return [sentence for part in parts if (sentence := part(report))]


def _quality(report: Figures) -> str:
    metric, teacher, student = report["metric"], report["models"]["teacher"], report["models"]["student"]
    name, own = name_of(report, metric), score(student["score"], metric)
    if teacher is None:
        return f"The model's {name} is {own} ({span(student['interval'], metric)})."
    if report["reference"] == "teacher":
        return (
            f"On the teacher's own answers the student scores {own} in {name}{speed(report)}. "
            "No evaluation row has an answer, so this does not say whether either is right."
        )
    if metric in ANSWERS and student["score"] < teacher["score"]:
        return f"The student keeps {student['score'] / teacher['score']:.1%} of the teacher's {name}{speed(report)}."
    better = " (lower is better)" * (metric in LIKELIHOODS)
    theirs = score(teacher["score"], metric)
    return f"The student scores {own} against the teacher's {theirs} in {name}{better}{speed(report)}."


def _is_gain(difference: Figures, metric: str) -> bool:
    return (difference["value"] < 0) == (metric in LIKELIHOODS)


def _against_teacher(report: Figures) -> str:
    difference, metric = report["differences"].get("student_minus_teacher"), report["metric"]
    if difference is None or report["reference"] == "teacher":
        return ""
    if not difference["clear"]:
        return unclear(difference, metric, "student and teacher")
    if _is_gain(difference, metric):
        why = ", and it was trained on rows like them" * bool(report["rows"]["labelled"])
        return f"Its {name_of(report, metric)} is {gap(difference, metric)} better than the teacher's here{why}."
    return f"Its {name_of(report, metric)} is {gap(difference, metric)} worse than the teacher's."


def _against_control(report: Figures) -> str:
    difference, metric = report["differences"].get("distilled_minus_control"), report["metric"]
    if difference is None or unchanged(report):
        return ""
    control = "a copy that was cut and trained on your data alone" if report["cut"] else "training on your data alone"
    if not difference["clear"]:
        return unclear(difference, metric, f"distilling and {control}")
    share = (
        ""
        if unit(metric)
        else f", or {abs(difference['value']) / max(report['models']['control']['score'], 1e-9):.0%},"
    )
    effect = "improved" if _is_gain(difference, metric) else "worsened"
    return f"The teacher {effect} the {name_of(report, metric)} by {gap(difference, metric)}{share} against {control}."


def _unfinished(report: Figures) -> str:
    counts, rows = report["unfinished"], report["rows"]["generated"]
    if counts.get("student", 0) - counts.get("teacher", 0) <= 0.1 * rows:
        return ""
    theirs = f", against {counts['teacher']} of the teacher's" if "teacher" in counts else ""
    return f"{counts['student']} of its {rows} answers did not end within {report['max_new_tokens']} tokens{theirs}."


def _blank(report: Figures) -> str:
    rows = report["rows"]["generated"]
    many = {role: count for role, count in report.get("blank", {}).items() if count > 0.1 * rows}
    counts = " and ".join(f"{count} of the {role}'s" for role, count in many.items())
    return f"Of {counted(rows, 'answer')}, {counts} are blank." * bool(many)


def _method(report: Figures) -> str:
    return f"The method was {report['method']}." if report.get("delivered") == "student" else ""


def _few_rows(report: Figures) -> str:
    rows = report["rows"]
    if report["metric"] in ANSWERS and rows["generated"] < rows["scored"]:
        return f"The {name_of(report, report['metric'])} rests on {counted(rows['generated'], 'answer')}."
    return few_rows(report, 30)
