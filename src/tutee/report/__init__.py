"""Draws the measurements handed to it: for the terminal, as a page, and as a model card."""

from tutee.report.card import model_card
from tutee.report.documents import Estimate, Export, Funnel, Report, Study

__all__ = ["Estimate", "Export", "Funnel", "Report", "Study", "model_card"]
