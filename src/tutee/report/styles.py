"""Which words, table and page a report gets."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from tutee.options import DIFFUSION, ENCODERS, REPRESENTATION
from tutee.report import diffusion, encoders, figures, language, representation, verdict
from tutee.report.figures import Figures


class Style(NamedTuple):
    template: str
    words: ModuleType
    model_table: Callable[[Figures], list[list[str]]]
    shown_models: Callable[[Figures], dict[str, Figures]] = figures.shown_models

    def verdict(self, report: Figures) -> list[str]:
        return self.words.verdict(report)


def style_of(report: Figures) -> Style:
    if figures.is_language(report):
        return Style("language", language, language.model_table)
    if report["task"] in ENCODERS:
        return Style("encoder", encoders, encoders.model_table)
    if report["task"] == DIFFUSION:
        return Style("diffusion", diffusion, diffusion.model_table, diffusion.shown_models)
    if report["task"] == REPRESENTATION:
        return Style("representation", representation, representation.model_table, representation.shown_models)
    return Style("classifier", verdict, figures.model_table)
