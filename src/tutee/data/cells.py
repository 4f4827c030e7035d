"""Recognising the numbers in a table that was read as text."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tutee.data.source import Source
from tutee.errors import TuteeError, shorten

GAPS = ("", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a")
POINT = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
COMMA = r"[+-]?\d+(?:,\d+)?(?:e[+-]?\d+)?"
THOUSANDS = r"[+-]?[1-9]\d{0,2}(?:[,.]\d{3})"
DRESSED = r"[(+$€£ -]*\d[\d,.'’ ]*[%$€£) -]*"
VERSION = r"\d+\.\d{1,2}(?:\.\d+)+"
MAX_CODES = 12
CODE = r"0\d+"


def is_numeric(cells: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(cells)


def typed_table(frame: pd.DataFrame, source: Source, numeric: Mapping[Any, bool]) -> pd.DataFrame:
    """A file's columns get their types. A DataFrame's keep theirs, unless `numeric` says otherwise."""
    columns = {}
    for name, cells in frame.items():
        if cells.dtype == object and not source.untyped:
            nested = cells.map(lambda cell: isinstance(cell, list | dict | np.ndarray))
            if nested.any():
                raise TuteeError(f"{source.place(int(nested.argmax()))}: the column {name} is nested. Flatten it.")
        contradicts = name in numeric and numeric[name] != is_numeric(cells) and cells.dtype != "category"
        columns[name] = typed_cells(cells, source.place, numeric.get(name)) if source.untyped or contradicts else cells
    return pd.DataFrame(columns)


def typed_cells(cells: pd.Series, place: Callable[[int], str], numeric: bool | None) -> pd.Series:
    """Numbers where the column holds numbers, else its texts. `numeric` is given where a model knows.

    `NA` and its like are gaps among numbers and plain text among words. Codes such as `007` are text.
    """
    texts = cells.astype(object).where(cells.notna(), "").astype(str).astype("string[pyarrow]").str.strip()
    lower = texts.str.normalize("NFKC").str.lower().str.replace("−", "-")
    filled = lower[~lower.isin(GAPS)]

    def matching(pattern: str) -> pd.Series:
        return filled.str.fullmatch(pattern)

    def refuse(unfit: pd.Series, problem: str) -> TuteeError:
        row = int(unfit.idxmax())
        return TuteeError(f"{place(row)}: {shorten(texts[row])!r} in the column {cells.name} {problem}")

    as_text = texts.astype(object).where(texts != "", np.nan)
    if numeric is False or (numeric is None and matching(CODE).any()):
        return as_text
    if len(filled) and filled.isin(("true", "false")).all():
        flags = (filled == "true").astype(bool)
        return flags if len(filled) == len(texts) else flags.astype(float).reindex(texts.index)
    plain = matching(POINT)
    if not plain.all() and matching(COMMA).all():
        if matching(THOUSANDS)[~plain].all():
            raise refuse(~plain, "may be thousands or a decimal. Write it with a decimal point and no commas.")
        filled = filled.str.replace(",", ".")
    elif not plain.all():
        # Words among a few whole numbers are categories, as in 1, 2, 3+. Among measurements they are slips.
        measured = filled[plain].nunique() > MAX_CODES or filled[plain].str.contains(".", regex=False).any()
        if numeric or (measured and plain.mean() > 0.5) or (matching(DRESSED) & ~matching(VERSION)).all():
            raise refuse(~plain, "is not a plain number. Write it as 1234.5, or leave the cell empty.")
        return as_text
    numbers = filled.astype("float64").reindex(texts.index)
    whole = len(filled) == len(texts) and matching(r"[+-]?\d{1,15}").all()
    return numbers.astype("int64") if whole else numbers
