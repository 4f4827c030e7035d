"""An Excel workbook as the CSV text that its sheet would be saved as."""

import csv
import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from tutee.data.delimited import TITLE_ROWS, plain_name
from tutee.errors import TuteeError, cause, listed

MAX_UNPACKED = 1 << 30


UNSAVED_FORMULA = re.compile(rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n") if "_x" in value else value
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value


def _sheets(path: Path) -> dict[str, list[tuple[Any, ...]]]:
    """The visible ones that hold anything. A formula gives the value that was saved with it."""
    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED:
            raise TuteeError(f"{path} unpacks to more than 1 GB. Save it as CSV.")
        for part in (name for name in archive.namelist() if name.startswith("xl/worksheets/")):
            if cell := UNSAVED_FORMULA.search(archive.read(part)):
                raise TuteeError(
                    f"{path} has a formula without its value in {cell[1].decode()}. Open it in a spreadsheet, and "
                    f"save it."
                )
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        sheets = [
            own
            for own in load_workbook(file, read_only=True, data_only=True).worksheets
            if own.sheet_state == "visible"
        ]
        for sheet in sheets:
            sheet.reset_dimensions()  # some programs state a wrong size
        read = {sheet.title: list(sheet.iter_rows(values_only=True)) for sheet in sheets}
    return {name: rows for name, rows in read.items() if any(cell is not None for row in rows for cell in row)}


def sheet_text(path: Path, expected: set[str]) -> str:
    """Of several sheets, the one whose header has the most of the `expected` names."""
    try:
        sheets = _sheets(path)
    except TuteeError:
        raise
    except Exception as error:  # zip, XML and openpyxl each raise their own kinds
        raise TuteeError(
            f"{path} cannot be read as xlsx ({cause(error)}). Save it again, without a password."
        ) from None
    known = {
        name: max(len(set(map(plain_name, row)) & expected) for row in rows[:TITLE_ROWS])
        for name, rows in sheets.items()
    }
    best = [name for name in sheets if known[name] == max(known.values())]
    if len(best) > 1:
        raise TuteeError(f"{path} has rows on the sheets {listed(best)}. Save the one that you mean by itself.")
    rows = sheets[best[0]] if best else []
    used = sorted({column for row in rows for column, cell in enumerate(row) if cell is not None})
    text = io.StringIO()
    cells = ([_cell(row[column]) if column < len(row) else None for column in used] for row in rows)
    csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(cells)
    return text.getvalue()
