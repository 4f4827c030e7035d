"""Which words and table a report gets."""

from collections.abc import Callable
from typing import NamedTuple

from tutee.options import ENCODERS
from tutee.report import encoders, figures, language, verdict
from tutee.report.figures import Figures


class Style(NamedTuple):
    verdict: Callable[[Figures], list[str]]
    model_table: Callable[[Figures], list[list[str]]]


def style_of(report: Figures) -> Style:
    if figures.is_language(report):
        return Style(language.verdict, language.model_table)
    if report["task"] in ENCODERS:
        return Style(encoders.verdict, encoders.model_table)
    return Style(verdict.verdict, figures.model_table)
