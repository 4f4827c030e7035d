"""Recognising the numbers in a table that was read as text."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tutee.data.source import Source
from tutee.errors import TuteeError, shorten

GAPS = ("", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a")
POINT = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
COMMA = r"[+-]?\d+(?:,\d+)?(?:e[+-]?\d+)?"
THOUSANDS = r"[+-]?[1-9]\d{0,2}(?:[,.]\d{3})"
DRESSED = r"[(+$€£ -]*\d[\d,.'’ ]*[%$€£) -]*"
VERSION = r"\d+\.\d{1,2}(?:\.\d+)+"
MAX_CODES = 12
CODE, WHOLE = r"0\d+", r"[+-]?\d{1,15}"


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
    if not isinstance(cells.dtype, pd.StringDtype):
        cells = cells.astype(object).where(cells.notna(), "").astype(str)
    texts = cells.astype("string[pyarrow]").fillna("").str.strip()
    # Most columns are finite numbers as Python writes them, and need no closer look.
    numbers = None if numeric is False else _floats(texts)
    if numbers is None or not np.isfinite(numbers).all() or (numeric is None and texts.str.fullmatch(CODE).any()):
        plain = None if numeric is False else _plain_numbers(texts, place, numeric)
        if plain is None:
            return texts.astype(object).where(texts != "", np.nan)
        if plain.dtype == bool:
            return plain if len(plain) == len(texts) else plain.astype(float).reindex(texts.index)
        texts = plain.reindex(texts.index)
        numbers = _floats(texts)
    assert numbers is not None
    whole = (numbers == numbers.round()).all() and texts.str.fullmatch(WHOLE).all()
    return pd.Series(numbers.astype("int64") if whole else numbers, texts.index, name=cells.name)


def _floats(texts: pd.Series) -> np.ndarray | None:
    try:
        return np.array(pa.array(texts).cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _plain_numbers(texts: pd.Series, place: Callable[[int], str], numeric: bool | None) -> pd.Series | None:
    """The cells that are no gaps, as flags or as Python writes numbers. None for a column of words."""
    lower = texts if texts.str.fullmatch("[ -~]*").all() else texts.str.normalize("NFKC").str.replace("−", "-")
    filled = (lower := lower.str.lower())[~lower.isin(GAPS)]
    matching = filled.str.fullmatch

    def refuse(unfit: pd.Series, problem: str) -> TuteeError:
        row = int(unfit.idxmax())
        return TuteeError(f"{place(row)}: {shorten(texts[row])!r} in the column {texts.name} {problem}")

    if numeric is None and matching(CODE).any():
        return None
    if len(filled) and filled.isin(("true", "false")).all():
        return (filled == "true").astype(bool)
    if (plain := matching(POINT)).all():
        return filled
    if matching(COMMA).all():
        if matching(THOUSANDS)[~plain].all():
            raise refuse(~plain, "may be thousands or a decimal. Write it with a decimal point and no commas.")
        return filled.str.replace(",", ".")
    # Words among a few whole numbers are categories, as in 1, 2, 3+. Among measurements they are slips.
    measured = filled[plain].nunique() > MAX_CODES or filled[plain].str.contains(".", regex=False).any()
    if numeric or (measured and plain.mean() > 0.5) or (matching(DRESSED) & ~matching(VERSION)).all():
        raise refuse(~plain, "is not a plain number. Write it as 1234.5, or leave the cell empty.")
    return None
