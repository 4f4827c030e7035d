"""What must hold for any input. The examples are seeded, so a failure repeats."""

import csv
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as any_
from language_helpers import tokenizer, wrapped

from tutee import TuteeError
from tutee.data.batching import Stream, group_by_length, pack
from tutee.data.cells import typed_cells
from tutee.data.delimited import parse_delimited
from tutee.data.inputs import hashed
from tutee.data.read import Reader
from tutee.models.dialect import Dialect
from tutee.models.vocabularies import Bridge
from tutee.teachers.cache import Cache, RaggedCache
from tutee.workflows import run_file

seeded = settings(
    derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
letters = any_.characters(categories=("L", "N", "P", "S"), include_characters=' ,;"\t\n|')
texts = any_.text(letters, min_size=1, max_size=20).map(str.strip).filter(
    lambda own: own and own != "text"
) | any_.sampled_from(["NA", "007", "null", "=1+1"])
tables = any_.lists(any_.tuples(texts, any_.sampled_from(["yes", "no", ""])), min_size=1, max_size=12)
lengths = any_.lists(any_.integers(1, 70), min_size=1, max_size=40).map(np.array)


def read(name):
    return Reader({"text", "label"}).read(name, "data")


def write_sheet(sheet, rows):
    for row in rows:
        sheet.append(row)
        for cell in sheet[sheet.max_row] if row else ():
            cell.data_type = "s" if isinstance(cell.value, str) else cell.data_type


@seeded
@given(
    tables,
    any_.sampled_from([",", ";", "\t", "jsonl", "json", "xlsx"]),
    any_.sampled_from(["\n", "\r\n"]),
    any_.booleans(),
)
def test_a_table_is_read_as_it_was_written(rows, kind, end, marked):
    records, text = [{"text": text, "label": label} for text, label in rows], io.StringIO()
    if kind == "xlsx":
        write_sheet((book := openpyxl.Workbook()).active, [("text", "label"), *rows])
        book.save(name := "rows.xlsx")
    else:
        if len(kind) == 1:
            csv.writer(text, delimiter=kind, lineterminator=end, quoting=csv.QUOTE_ALL).writerows(
                [("text", "label"), *rows]
            )
        else:
            text.write(json.dumps(records, indent=1) if kind == "json" else end.join(map(json.dumps, records)))
        name = f"rows.{'csv' if len(kind) == 1 else kind}"
        Path(name).write_bytes(text.getvalue().encode("utf-8-sig" if marked else "utf-8"))
    assert read(name).content.to_dict("records") == records


@seeded
@given(
    any_.binary(max_size=200) | any_.text('ab,;"{}[]:\n\t 1-', max_size=80).map(str.encode),
    any_.sampled_from(["csv", "tsv", "json", "jsonl", "txt", "conll", "xlsx", "yaml"]),
)
def test_any_bytes_give_rows_or_an_error_that_names_the_file(content, suffix):
    (path := Path(f"odd.{suffix}")).write_bytes(content)
    try:
        assert run_file.read(path) is not None if suffix == "yaml" else len(read(path).content)
    except TuteeError as error:
        assert path.name in str(error)


def test_a_workbook_as_people_keep_one():
    book = openpyxl.Workbook()
    write_sheet(book.active, [["How to label"], ["Read each text."]])
    rows = [
        [None, "Tickets, May"],
        [],
        [None, " Text", "Label"],
        [None, "late, again", 1.0],
        [],
        [None, 12345678901, None],
    ]
    write_sheet(book.create_sheet("Tickets"), rows)
    write_sheet(old := book.create_sheet("Old"), [["text", "label"], ["gone", 0]])
    old.sheet_state = "hidden"
    book.save("book.xlsx")
    source = read("book.xlsx")
    assert source.content.to_numpy().tolist() == [["late, again", "1"], ["12345678901", ""]]
    assert source.place(1) == "book.xlsx, line 6"
    old.sheet_state = "visible"
    book.save("book.xlsx")
    with pytest.raises(TuteeError, match="has rows on the sheets Tickets, Old"):
        read("book.xlsx")
    old.append(["sum", "=1+1"])
    book.save("book.xlsx")
    with pytest.raises(TuteeError, match="a formula without its value in B3"):
        read("book.xlsx")


@seeded
@given(lengths, any_.integers(1, 300), any_.integers(1, 20), any_.integers(0, 50))
def test_groups_cover_each_row_once_within_their_limits_and_the_rest_forms_as_before(sizes, tokens, rows, padding):
    groups = group_by_length(sizes, tokens, rows, padding)
    assert sorted(np.concatenate(groups)) == list(range(len(sizes)))
    assert all(len(own) <= rows and (len(own) == 1 or sizes[own].sum() <= tokens) for own in groups)
    rest = np.setdiff1d(np.arange(len(sizes)), groups[0])
    assert [rest[own].tolist() for own in group_by_length(sizes[rest], tokens, rows, padding)] == [
        own.tolist() for own in groups[1:]
    ]


@seeded
@given(lengths)
def test_packed_rows_neither_overlap_nor_cross_a_line(sizes):
    lines, width, starts, _ = pack(sizes)
    taken = np.concatenate([np.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)])
    assert len(set(taken)) == len(taken)
    assert taken.max() < lines * width
    assert (starts // width == (starts + sizes - 1) // width).all()


@seeded
@given(any_.integers(1, 30), any_.integers(1, 30))
def test_a_stream_shows_every_row_equally_often(rows, per_step):
    stream = Stream(np.arange(rows), min(per_step, rows), (0,))
    assert set(np.bincount(np.concatenate([stream.at(step) for step in range(rows)]))) == {min(per_step, rows)}


@pytest.fixture(scope="module")
def bridge():
    return Bridge(*(Dialect(wrapped("llama", words=tokenizer(**own))) for own in ({}, {"spaces": True, "size": 320})))


@seeded
@given(
    any_.lists(any_.sampled_from(["hot", "word", "é", "世界", "🙂", "please", "42"]), min_size=1, max_size=8).map(
        " ".join
    )
)
def test_aligned_spans_hold_the_same_text_in_both_tokenizers(bridge, text):
    ids = bridge.student.answer(text)
    [theirs], own_spans, their_spans = bridge.align_all([ids])
    assert set(own_spans) - {-1} == set(their_spans) - {-1} != set()
    for span in set(own_spans) - {-1}:
        assert (
            bridge.student.text(ids[own_spans == span]).strip()
            == bridge.teacher.text(theirs[their_spans == span]).strip()
        )


@seeded
@given(any_.lists(any_.lists(any_.integers(0, 40), min_size=1, unique=True), min_size=1, max_size=5))
def test_a_cache_gives_back_what_any_runs_put(puts):
    keys, known = hashed((bytes([n]) for n in range(41)), ""), sorted({row for rows in puts for row in rows})
    with tempfile.TemporaryDirectory() as folder:
        fixed, ragged = Path(folder), Path(folder, "ragged")
        for rows in puts:
            Cache(fixed).put(keys[rows], np.array(rows, np.float32)[:, None] * np.float32([1, -1]))
            with (own := RaggedCache(ragged).keeping({"name": "a"}, lambda size: True)).writing():
                own.put({bytes([row]) * 16: b"x" * row for row in rows})
        found, logits = Cache(fixed).get(keys)
        assert np.flatnonzero(found).tolist() == logits[:, 0].tolist() == known
        own = RaggedCache(ragged).keeping({}, lambda size: True)
        assert [own.get(bytes([row]) * 16) for row in range(41)] == [
            b"x" * row if row in known else None for row in range(41)
        ]


@seeded
@given(
    any_.lists(any_.lists(any_.sampled_from(["", " ", "a b", " 7\u00a0", "x", "y", "\\", "é"]), max_size=3), max_size=6)
)
def test_a_table_without_quotes_reads_the_same_whole_and_line_by_line(rows):
    text = "A title\nx,y\n" + "".join(",".join(cells) + "\n" for cells in rows)

    def outcome(content):
        try:
            grid = next(parse_delimited(content, "a.csv", {"x", "y"}, ","))
        except TuteeError as error:
            return str(error)
        return grid.cells.to_numpy().tolist(), grid.lines, grid.title_rows, grid.repeated_headers

    assert outcome(text) == outcome(lambda: iter(text.splitlines(keepends=True)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["+5", "5.", ".5", "-1E3", "1e+2"], [5.0, 5.0, 0.5, -1000.0, 100.0]),
        (["+5", "-0", " 12"], [5, 0, 12]),
        (["1.0", "2"], [1.0, 2.0]),
        (["−3", "４", "NA"], [-3.0, 4.0, np.nan]),
        (["1", "nan"], [1.0, np.nan]),
        (["inf", "infinity"], ["inf", "infinity"]),
        (["007", "8"], ["007", "8"]),
        (["0x10", "1_0"], ["0x10", "1_0"]),
    ],
)
def test_each_way_to_write_a_number_gets_its_value_and_type(cells, expected):
    found = typed_cells(pd.Series(cells, dtype=object), str, None)
    assert repr(found.tolist()) == repr(expected)
