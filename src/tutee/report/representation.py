"""The report of vectors that were learnt without labels, in words and a table."""

from tutee.errors import counted
from tutee.report.figures import Figures, count, interval_text, milliseconds, score
from tutee.report.verdict import few_rows, gap, unclear


def shown_models(report: Figures) -> dict[str, Figures]:
    return {"student": report["models"]["student"], "before training": report["models"]["control"]}


def model_table(report: Figures) -> list[list[str]]:
    first, *others = report["models"]["student"]["scores"]
    table = [["", first, *others, "parameters", "latency"]]
    for name, model in shown_models(report).items():
        headline = interval_text(model, first) if others else score(model["score"], first)
        cells = (score(model["scores"][other], other) for other in others)
        table.append([name, headline, *cells, count(model["parameters"]), milliseconds(model["latency_ms"])])
    return table


def verdict(report: Figures) -> list[str]:
    student, change = report["models"]["student"], report["differences"].get("distilled_minus_control")
    collapse = (
        "Do not use it: it has collapsed, and gives all rows nearly the same vector. Lower --learning-rate, or raise "
        "--momentum."
    )
    sentences = [collapse] * report["collapsed"]
    if change is None:
        rows = counted(report["rows"]["scored"], "evaluation row")
        rank = f"On {rows}, which limits the figure, the student's vectors use about {student['score']:.0f} directions."
        return [*sentences, rank, "20 labelled evaluation rows or more would show what they are good for."]
    scores = {name: score(value) for name, value in student["scores"].items()}
    sentences.append(
        f"On the student's vectors, k-NN scores {scores['k-NN']} and a linear probe {scores['linear probe']}."
    )
    if change["clear"]:
        sentences.append(
            f"Training {'added' if change['value'] > 0 else 'cost'} {gap(change, 'k-NN')} of k-NN accuracy."
        )
    else:
        sentences.append(unclear(change, "k-NN", "the student and the network before training"))
    return list(filter(None, [*sentences, few_rows(report)]))
