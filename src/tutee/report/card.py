"""The model card. It holds none of the user's rows, so it can be published."""

import re

from tutee.errors import listed, printable
from tutee.report.figures import Figures, row_counts
from tutee.report.styles import style_of

PIPELINES = {name: name for name in ("text-classification", "image-classification", "token-classification")}
PIPELINES |= {
    "text-embedding": "sentence-similarity",
    "image-embedding": "image-feature-extraction",
    "causal-lm": "text-generation",
    "masked-lm": "fill-mask",
}


def _text(value: object) -> str:
    """As Markdown that shows these characters and does nothing else."""
    flat = " ".join(printable(str(value)).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|#~$@!]|:(?=/)|(?<=www)\.", r"\\\g<0>", flat)


def model_card(report: Figures, usage: str) -> str:
    student = _text(report["models"]["student"]["name"])
    teacher = _text((report["models"]["teacher"] or {"name": "its own moving average"})["name"])
    table = style_of(report).model_table(report)
    header, *rows = ("| " + " | ".join(map(_text, row)) + " |" for row in table)
    how = "trained on the data alone, after a check of" if report["delivered"] == "control" else "distilled from"
    lines = [
        "---",
        "tags:",
        "- tutee",
        "- distillation",
        *([f"pipeline_tag: {PIPELINES[report['task']]}"] if report["task"] in PIPELINES else []),
        "---",
        f"# A student of {teacher}",
        "",
        f"This is {student}, {how} {teacher} with Tutee {report['tutee']}.",
        *([f"Its classes are: {_text(listed(report['classes'], 100))}."] if "classes" in report else []),
        "",
        header,
        "|" + "---|" * header.count(" |"),
        *rows,
        "",
        *(f"- {_text(sentence)}" for sentence in report["verdict"]),
        "",
        f"{row_counts(report)} Intervals are 95%. Speed is for one typical row on the training machine.",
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
