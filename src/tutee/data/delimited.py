"""CSV and TSV as people and spreadsheets save them. Every cell stays text: `NA` and `007` are not touched."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tutee.errors import TuteeError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
SAMPLE_ROWS, TITLE_ROWS = 200, 20
MAX_CELL = 1 << 24

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


def plain_name(name: object) -> str:
    """A name without the differences that people do not mean: case, outer spaces, and space or - for _."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


@dataclass(frozen=True)
class Grid:
    header: list[str]
    rows: list[list[str]]
    lines: list[int]
    title_rows: int
    repeated_headers: int


def parse_delimited(text: str, name: str, expected: set[str]) -> Grid:
    """Find the separator and the header. `expected` holds plain names that a header is likely to have."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    layouts = [_layout(text[: 1 << 20], name, separator, expected) for separator in SEPARATORS]
    _, separator, title_rows, (header_line, header) = max(layouts, key=lambda layout: layout[0])
    if not header:
        raise TuteeError(f"{name} is empty.")
    if len(header) == 1:  # so its commas belong to the text
        separator = NO_SEPARATOR
    body = text.split("\n", header_line)[header_line:] or [""]
    records = _body(body[0], name, separator, len(header), header_line)
    while not header[-1]:
        header.pop()
    rows, lines = [], []
    for line, cells in records:
        if len(cells) != len(header):
            if any(cells[len(header) :]):
                raise TuteeError(
                    f"{name}, line {line}, has {len(cells)} fields and the header has {len(header)}. "
                    f"Put double quotes around a text that holds {separator!r}."
                )
            cells = (cells + [""] * len(header))[: len(header)]
        if cells != header:
            rows.append(cells)
            lines.append(line)
    return Grid(header, rows, lines, title_rows, len(records) - len(rows))


def _records(text: str, name: str, separator: str, first_line: int = 0, **dialect: object) -> Iterator[Record]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, **dialect)  # type: ignore[arg-type]
    start = first_line + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells != ["```"]:  # the end of a block pasted from a chat
                yield start, cells
            start = first_line + reader.line_num + 1
    except csv.Error as error:
        remedy = 'Close its quote, and write a quote inside a quoted text as "".'
        if "field limit" in str(error):
            remedy = f"A cell holds at most {MAX_CELL:,} characters."
        raise TuteeError(f"{name}, line {start}, cannot be read ({error}). {remedy}") from None


def _body(text: str, name: str, separator: str, width: int, first_line: int) -> list[Record]:
    """The rows under the header. Many tab-separated files never quote, and a quote in them is plain text."""
    literal = list(_records(text, name, separator, first_line, quoting=csv.QUOTE_NONE)) if separator == "\t" else []
    row_a_line = bool(literal) and all(len(cells) == width for _, cells in literal)
    try:
        quoted = list(_records(text, name, separator, first_line, strict=True))
    except TuteeError:
        if not row_a_line:
            raise
        return literal
    return literal if row_a_line and len(quoted) != len(literal) else quoted


def _layout(text: str, name: str, separator: str, expected: set[str]) -> tuple[tuple[int, ...], str, int, Record]:
    """How well a separator fits, the separator, the number of title rows, and the header."""
    records = list(islice(_records(text, name, separator), SAMPLE_ROWS))
    if not records:
        return (-1,), separator, 0, (0, [])
    filled = [sum(map(bool, cells)) for _, cells in records]
    widths = Counter(len(cells) for _, cells in records)
    width = max(widths, key=lambda size: (widths[size], size))
    full = max(count for count, (_, cells) in zip(filled, records, strict=True) if len(cells) == width)
    # A header may leave its first cell empty, over a column of row numbers.
    first_full = next(i for i, (_, cells) in enumerate(records) if filled[i] + (not cells[0]) >= full)
    known = [len({plain_name(cell) for cell in cells} & expected) for _, cells in records[:TITLE_ROWS]]
    best = max(range(len(known)), key=lambda i: (known[i], i <= first_full and filled[i]))
    # One familiar word further down is as likely to be data as a header.
    convincing = known[best] > 1 or (known[best] == 1 and (best <= first_full or full == 1))
    index = best if convincing else first_full
    line, header = records[index]
    below = [len(cells) == len(header) for _, cells in records[index:]]
    regular = len(header) > 1 and sum(below) >= 0.9 * len(below)
    return (known[best] if convincing else 0, regular, -line, len(header)), separator, index, records[index]
