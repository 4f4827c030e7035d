"""Files as users save them give the clean file's rows, or an error that names the cause."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tutee import TuteeError
from tutee.data.columns import USUAL_NAMES
from tutee.data.read import Reader
from tutee.data.rows import Rows, Wanted

CLASSES = ["NEGATIVE", "POSITIVE"]
TEXTS, IDS = ["good, really", "NA", "007", 'a "quote"; café', "null"], [1, 0, 1, 0, -1]
NAMES = ["positive", "negative", "positive", "negative", ""]


def table(separator=",", header=("text", "label"), labels=NAMES, end="\n", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end, **dialect).writerows(
        [header, *zip(TEXTS, labels, strict=True)]
    )
    return text.getvalue()


def rows_of(content, name="rows.csv", text=True, **wanted):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Rows({"data": Reader(USUAL_NAMES).read(name, "data")}, Wanted(text, classes=CLASSES, **wanted))


RECORDS = [{"text": text, "label": label or None} for text, label in zip(TEXTS, NAMES, strict=True)]
SAME = {
    "clean.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "pipes.csv": table("|"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "bom-crlf.CSV": "\ufeff" + table(end="\r\n"),
    "old-mac.csv": table(end="\r"),
    "header.csv": table(header=(" Text ", "LABEL")),
    "empty-rows.csv": "\n\n" + table().replace("NA", "\n,\nNA") + ",\n\n",
    "title.csv": "Reviews, spring\n\n" + table(),
    "padded-title.csv": "Sentiment;\n;\n" + table(";"),
    "sep-line.csv": "sep=;\n" + table(";"),
    "trailing-separators.csv": table().replace("\n", ",,\n"),
    "short-last-row.csv": table().removesuffix(",\n"),
    "joined-files.csv": table().replace("007", "text,label\n007"),
    "ids.csv": table(labels=["1", "0", "1", "0", ""]),
    "float-ids.csv": table(labels=["1.0", "0.0", "1.0", "0.0", "-1"]),
    "cases.csv": table(labels=[" Positive", "NEGATIVE ", "positive", "Negative", " "]),
    "other-label-name.csv": table(header=("text", "verdict")),
    "row-numbers.csv": pd.DataFrame(RECORDS).to_csv(),
    "never-quoted.tsv": "text\tlabel\n" + "".join(f"{t}\t{n}\n" for t, n in zip(TEXTS, NAMES, strict=True)),
    "lines.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "key-case.jsonl": "\n".join(map(json.dumps, RECORDS)).replace('"text"', '"Text"', 2),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({"text": TEXTS, "label": IDS}),
    "rows.parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("name", SAME)
def test_every_spelling_gives_the_same_rows(name):
    rows = rows_of(SAME[name], name)
    assert rows.inputs.native() == TEXTS
    assert rows.labels(CLASSES).tolist() == IDS


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text('ab ,;|\t"\n', min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t|"))
def test_whatever_a_csv_writer_writes_is_read_back(texts, separator):
    assume(separator != "\t" or not any("\t" in text and "\n" in text for text in texts))  # or two rows, unquoted
    content = io.StringIO()
    csv.writer(content, delimiter=separator).writerows([("text", "label"), *((text, "1") for text in texts)])
    assert rows_of(content.getvalue()).inputs.native() == texts


def test_one_column_keeps_its_commas():
    assert rows_of('text\na, b\n"c, d"\ne; f\n').inputs.native() == ["a, b", "c, d", "e; f"]


def test_a_stray_quote_in_a_tsv_swallows_no_rows():
    rows = rows_of('text\tlabel\n"so it began\t1\nand went on\t0\nand ended"\t1\n', "rows.tsv")
    assert rows.inputs.native() == ['"so it began', "and went on", 'and ended"']


def test_a_familiar_word_in_the_data_is_not_taken_for_the_header():
    rows = rows_of("body,stars\nfirst,1\nreview,0\nlast,1\n", text_columns=["body"])
    assert rows.inputs.native() == ["first", "review", "last"]


def test_rows_without_text_are_counted_and_located():
    rows = rows_of('text,label\n"two\nlines",1\n ,0\nlast,1\n')
    assert (len(rows), rows.skipped) == (2, 1)
    assert rows.notes == ["Skipped 1 row without text; the first is rows.csv, line 4."]
    assert rows.place(1) == "rows.csv, line 5"


def test_pairs_are_found_by_their_usual_names():
    assert rows_of("hypothesis,premise\nb,a\n").inputs.native() == [("a", "b")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv is empty"),
        ("a.csv", "text,label\n", "a.csv has no rows"),
        (
            "a.csv",
            "id,body,stars\n1,quite a good film,5\n",
            "It has: id, body, stars. Choose one with --text-column body",
        ),
        ("a.csv", "good film,positive\nbad film,negative\n", "add a header"),
        ("a.csv", "review,comment\na,b\n", "more than one possible text column: review, comment"),
        ("a.csv", "text,text,label\na,b,1\n", "2 columns named text"),
        ("a.csv", "text,label\nfine,1\ngood, really,1\n", "line 3, has 3 fields"),
        ("a.csv", 'text,label\nfine,1\n"open,1\nnext,0\n', "line 3, cannot be read"),
        ("a.csv", "text,label\ncafé,1\n".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ("a.csv", "text,label\ngood,1\n".encode("utf-16"), "not UTF-8"),
        ("a.csv", "text,label\ngood,postive\n", "line 2: the label 'postive'.*Did you mean POSITIVE"),
        ("a.csv", "text,label\ngood,2\nbad,1\n", "Class ids run from 0 to 1"),
        ("a.csv", "text,label\ngood,1\nbad,-1\n", "the labels are -1 and 1"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n{"text": "c"}\n', "is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": ["b"]}\n', "line 2: the text is a list"),
        ("a.jsonl", '{"text": "a", "label": ["positive", "negative"]}\n', "add --multi-label"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("a.txt", "a" * 1_000_001, "over 1,000,000 characters", id="long"),
        ("a.parquet", "text\n", "cannot be read as parquet"),
        ("a.docx", "text\n", "not a kind of file"),
    ],
)
def test_a_bad_file_gets_its_cause(name, content, message):
    with pytest.raises(TuteeError, match=message):
        rows_of(content, name).labels(CLASSES)


@pytest.mark.parametrize(
    "content",
    [
        "size,country,code,label\n1.5,NA,007,1\nNA,DE,12,0\n2000.25,,3,1\n",
        "Report;;;\n\nsize;country;code;label\n1,5;NA;007;1\n;DE;12;0\n2000,25;;3;1\n",
        ",size,country,code,label\n0, 1.50,NA,007,1\n1,nan,DE,12,0\n2,2.00025E3,,3,1\n",
    ],
)
def test_a_table_gets_numbers_gaps_and_codes(content):
    frame = rows_of(content, text=False).inputs.frame
    assert list(frame.columns) == ["size", "country", "code"]
    np.testing.assert_array_equal(frame["size"], [1.5, np.nan, 2000.25])
    assert frame["country"].fillna("gap").tolist() == ["NA", "DE", "gap"]
    assert frame["code"].tolist() == ["007", "12", "3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('size,label\n12,1\n"1,234",0\n', "line 3: '1,234' in the column size may be thousands or a decimal"),
        ("size,label\n$12,1\n$13.50,0\n", "line 2: '\\$12' in the column size is not a plain number"),
        ("size,label\n" + "1.5,1\n" * 2 + "#DIV/0!,0\n", "line 4: '#DIV/0!'"),
        ("1.5,3.1,0\n2.5,1.0,1\n", "has no header"),
    ],
)
def test_an_unclear_number_is_refused(content, message):
    with pytest.raises(TuteeError, match=message):
        rows_of(content, text=False)


def test_words_among_a_few_whole_numbers_are_categories():
    content = "children,label\n" + "0,1\n1,1\n2,0\n" * 10 + "3+,0\n"
    assert set(rows_of(content, text=False).inputs.frame["children"]) == {"0", "1", "2", "3+"}
