"""The report of a tagger, a regressor or an embedding model, in words and tables."""

from tutee.options import TEXT_VECTORS
from tutee.report.figures import Figures, count, interval_text, milliseconds, score, shown_models, span
from tutee.report.verdict import against_control, against_teacher, delivery, few_rows, speed, teacher_check, unchanged

NAMES = {"f1": "F1", "f1 agreement": "F1 against the teacher", "agreement": "same tag", "rmse": "RMSE"}
NAMES |= {"spearman": "Spearman", "spearman agreement": "Spearman with the teacher", "same best": "same best passage"}
NAMES |= {
    "pearson": "Pearson",
    "pearson agreement": "Pearson with the teacher",
    "cosine": "centred cosine to the teacher",
}
SMALL_INDEX = 500
IN_TABLE = ("f1", "f1 agreement", "agreement", "spearman", "spearman agreement", "same best", "recall@10", "cosine")


def name_of(metric: str) -> str:
    return NAMES.get(metric, metric)


def shown_metrics(report: Figures) -> list[str]:
    return list(dict.fromkeys([report["metric"], *report["models"]["student"]["scores"]]))


def model_table(report: Figures) -> list[list[str]]:
    first, *others = shown_metrics(report)
    others = [name for name in others if name in IN_TABLE]
    table = [["", *map(name_of, (first, *others)), "parameters", "latency"]]
    for name, model in shown_models(report).items():
        headline = interval_text(model, first) if first in model["scores"] else "-"
        cells = (score(model["scores"].get(other), other) for other in others)
        table.append([name, headline, *cells, count(model["parameters"]), milliseconds(model["latency_ms"])])
    return table


def verdict(report: Figures) -> list[str]:
    parts = (
        delivery,
        unchanged,
        _quality,
        _unjudged,
        against_teacher,
        against_control,
        _index,
        teacher_check,
        _few_rows,
    )
    return [sentence for part in parts if (sentence := part(report))]


def _quality(report: Figures) -> str:
    metric, teacher, student = report["metric"], report["models"]["teacher"], report["models"]["student"]
    name, own = name_of(metric), score(student["score"], metric)
    if teacher is None:
        return f"The model's {name} is {own} ({span(student['interval'], metric)})."
    if report["reference"] == "teacher":
        return f"The student scores {own} in {name}{speed(report)}."
    if not 0 < student["score"] < teacher["score"]:
        theirs = score(teacher["score"], metric)
        return f"The student scores {own} against the teacher's {theirs} in {name}{speed(report)}."
    return f"The student keeps {student['score'] / teacher['score']:.1%} of the teacher's {name}{speed(report)}."


def _index(report: Figures) -> str:
    recall = report["models"]["student"]["scores"].get("recall@10")
    if recall is None:
        return ""
    index = f"the teacher's index of {report['indexed']:,} rows"
    chance = f"; guessing would find {score(10 / (report['indexed'] - 1))}" * (report["indexed"] < SMALL_INDEX)
    return f"In {index}, its queries find {score(recall)} of the teacher's ten nearest{chance}."


def _unjudged(report: Figures) -> str:
    teacher = report["models"]["teacher"]
    return "No label judges either model, so this does not say whether they are right." * bool(
        teacher and not teacher["scores"]
    )


def _few_rows(report: Figures) -> str:
    return few_rows(report, noun="pair" if (report["task"], report["metric"]) == (TEXT_VECTORS, "spearman") else "row")
