"""The model card. It holds none of the user's rows, so it can be published."""

import re

from tutee.errors import listed, printable
from tutee.report.figures import Figures, model_table, row_counts


def _text(value: object) -> str:
    """As Markdown that shows these characters and does nothing else."""
    flat = " ".join(printable(str(value)).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|#~$@!]|:(?=/)|(?<=www)\.", r"\\\g<0>", flat)


def model_card(report: Figures, usage: str) -> str:
    student, teacher = (_text(report["models"][role]["name"]) for role in ("student", "teacher"))
    header, *rows = ("| " + " | ".join(map(_text, row)) + " |" for row in model_table(report))
    how = "trained on labels alone, after a check of" if report["delivered"] == "control" else "distilled from"
    lines = [
        "---",
        "tags:",
        "- tutee",
        "- distillation",
        *["pipeline_tag: text-classification"] * (report["task"] == "text-classification"),
        "---",
        f"# A student of {teacher}",
        "",
        f"This is {student}, {how} {teacher} with Tutee {report['tutee']}.",
        f"Its classes are: {_text(listed(report['classes'], 100))}.",
        "",
        header,
        "|" + "---|" * header.count(" |"),
        *rows,
        "",
        *(f"- {_text(sentence)}" for sentence in report["verdict"]),
        "",
        f"{row_counts(report)} Intervals are 95%. Latency is for one typical row on the training machine.",
        "",
        "## Use",
        "",
        "```python",
        'folder = "."  # this folder',
        usage,
        "```",
        "",
        "A student takes on its teacher's mistakes and biases. The licences of the teacher, the starting model",
        "and the data may apply to it.",
    ]
    return "\n".join(lines) + "\n"
