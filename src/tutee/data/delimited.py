"""CSV and TSV as people and spreadsheets save them. Every cell stays text: `NA` and `007` are not touched."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import islice
from operator import itemgetter

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from tutee.errors import TuteeError

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
SAMPLE_ROWS, SAMPLE_LINES, TITLE_ROWS = 200, 5000, 20
MAX_CELL = 1 << 24

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


def plain_name(name: object) -> str:
    """A name without the differences that people do not mean: case, outer spaces, and space or - for _."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


@dataclass(frozen=True)
class Grid:
    cells: pd.DataFrame
    lines: list[int]
    title_rows: int
    repeated_headers: int


def parse_delimited(
    content: str | Callable[[], Iterator[str]],
    name: str,
    expected: set[str],
    known_separator: str | None = None,
    most_rows: int | None = None,
) -> Iterator[Grid]:
    """Find the separator and the header, and give the rows in parts of `most_rows`.

    `expected` holds plain names that a header is likely to have. `content` is the text, or reads its lines.
    """
    lines = partial(_lines, content) if isinstance(content, str) else content
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    opening = "".join(islice(lines(), SAMPLE_LINES))[: 1 << 20]
    layouts = [_layout(opening, name, separator, expected) for separator in known_separator or SEPARATORS]
    _, separator, title_rows, (header_line, header) = max(layouts, key=lambda layout: layout[0])
    if not header:
        raise TuteeError(f"{name} is empty.")
    if len(header) == 1 and not known_separator:  # so its commas belong to the text
        separator = NO_SEPARATOR

    def body(**dialect: object) -> Iterator[Record]:
        return _records(islice(lines(), header_line, None), name, separator, header_line, **dialect)

    width = len(header)
    while not header[-1]:
        header.pop()
    if isinstance(content, str) and (grid := _unquoted(content, separator, header, header_line)):
        yield replace(grid, title_rows=title_rows)
        return
    records = body(quoting=csv.QUOTE_NONE) if separator == "\t" and _never_quotes(body, width) else body(strict=True)
    part = list(islice(records, most_rows))
    while True:
        rows = {
            line: _fitted(cells, len(header), f"{name}, line {line}", separator) if len(cells) != len(header) else cells
            for line, cells in part
        }
        rows = {line: cells for line, cells in rows.items() if cells != header}
        cells = pd.DataFrame(list(rows.values()), columns=header, dtype=object)
        yield Grid(cells, list(rows), title_rows, len(part) - len(rows))
        part, title_rows = list(islice(records, most_rows)), 0
        if not part:
            return


def _lines(text: str) -> Iterator[str]:
    return map(itemgetter(0), re.finditer(r".+\n?|\n", text))


def _unquoted(text: str, separator: str, header: list[str], header_line: int) -> Grid | None:
    """Arrow splits a table of many cells twenty times faster. Without quotes, each of its rows is one line."""
    body = "".join(text.split("\n", header_line)[header_line:])
    if len(header) < 2 or '"' in body:
        return None
    names = list(map(str, range(len(header))))
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(body.encode()),
            arrow_csv.ReadOptions(column_names=names),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:  # rows of other widths, or longer than its blocks
        return None
    columns = list(map(compute.utf8_trim_whitespace, table.columns))
    empty, repeated = (
        reduce(compute.and_, map(compute.equal, columns, cells)).to_numpy() for cells in ([""] * len(header), header)
    )
    kept = ~(empty | repeated)
    cells = pd.DataFrame(dict(enumerate(map(pd.arrays.ArrowStringArray, columns)))).set_axis(header, axis=1)
    lines = (np.flatnonzero(kept) + header_line + 1).tolist()
    return Grid(cells if kept.all() else cells[kept].reset_index(drop=True), lines, 0, int(repeated.sum()))


def _fitted(cells: list[str], width: int, place: str, separator: str) -> list[str]:
    if any(cells[width:]):
        raise TuteeError(
            f"{place}, has {len(cells)} fields and the header has {width}. Put double quotes around a text that holds "
            f"{separator!r}."
        )
    return (cells + [""] * width)[:width]


def _records(
    lines: Iterable[str], name: str, separator: str, first_line: int = 0, **dialect: object
) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, **dialect)  # type: ignore[arg-type]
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


def _never_quotes(body: Callable[..., Iterator[Record]], width: int) -> bool:
    """Many tab-separated files never quote, and a quote in them is plain text."""
    widths = Counter(len(cells) for _, cells in body(quoting=csv.QUOTE_NONE))
    if widths.keys() != {width}:
        return False
    try:
        return sum(1 for _ in body(strict=True)) != widths[width]
    except TuteeError:
        return True


def _layout(text: str, name: str, separator: str, expected: set[str]) -> tuple[tuple[int, ...], str, int, Record]:
    """How well a separator fits, the separator, the number of title rows, and the header."""
    records = list(islice(_records(io.StringIO(text), name, separator), SAMPLE_ROWS))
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
