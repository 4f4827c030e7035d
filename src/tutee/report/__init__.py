"""Draws the measurements handed to it: for the terminal, as a page, and as a model card."""

from tutee.report.card import model_card
from tutee.report.documents import Export, Report, Study

__all__ = ["Export", "Report", "Study", "model_card"]
