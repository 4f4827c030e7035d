import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from language_helpers import CHAT, prose, tokenizer, wrapped

from tutee import TuteeError
from tutee.data import read, spool
from tutee.data.dialogues import Document, TextReader
from tutee.data.examples import fitted, masked, tokens
from tutee.models.dialect import Dialect
from tutee.models.vocabularies import Bridge
from tutee.tasks.language import Corpus

CHATTED = [{"role": "user", "content": "hot?"}, {"role": "assistant", "content": "cold"}]
OTHER_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% elif m.role == 'user' %}"
    "<s>[ask] {{ m.content }} [/ask]{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


def dialect(family="llama", **words):
    return Dialect(wrapped(family, words=tokenizer(**words) if words else None))


def corpus_of(data, student, teacher=None, length=90, tmp=".", **reading):
    corpus = Corpus(student, teacher, length, tmp)
    corpus.read("data", TextReader(**reading).read(data, "data"), False)
    return corpus


def said(data, **reading):
    return [[tuple(turn) for turn in row.turns] for row in TextReader(**reading).read(data, "data")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHATTED},
        {"messages": json.dumps(CHATTED)},
        {"messages": [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHATTED]},
        {"conversations": [{"from": "human", "value": "hot?"}, {"from": "gpt", "value": "cold"}], "id": "x"},
        {"prompt": "hot?", "completion": "cold"},
        {"prompt": CHATTED[:1], "completion": CHATTED[1:]},
        {"Question": "hot?", "Answer": "cold"},
        {"source": "hot?", "target": "cold"},
        {"input": "hot?", "output": "cold"},
        {"instruction": "hot?", "input": "", "output": "cold", "text": "all of it"},
        {"instruction": "hot?", "context": None, "response": "cold"},
        {"article": "hot?", "highlights": "cold"},
    ],
)
@pytest.mark.parametrize("kind", ["list", "jsonl", "json", "parquet"])
def test_the_usual_layouts_say_the_same(row, kind, tmp_path):
    data = [row] if kind == "list" else tmp_path / f"rows.{kind}"
    if kind == "parquet":
        pd.DataFrame([row]).to_parquet(data)
    elif kind != "list":
        data.write_text(json.dumps([row] if kind == "json" else row))
    assert said(data) == [[("user", "hot?"), ("assistant", "cold")]]


def test_python_objects_and_csv_say_the_same(tmp_path):
    (tmp_path / "rows.csv").write_text("\ufeffquestion;answer\r\nhot?;cold\r\n", encoding="utf-8")
    for data in ([CHATTED], [("hot?", "cold")], (["hot?"], ["cold"]), tmp_path / "rows.csv"):
        assert said(data) == [[("user", "hot?"), ("assistant", "cold")]]


def test_alpaca_input_system_numbers_and_the_instruction():
    row = {"system": "Be brief.", "instruction": "Add.", "input": "2, 2", "output": 4}
    assert said([row], instruction="Task:") == [
        [("system", "Be brief."), ("user", "Task: Add.\n\n2, 2"), ("assistant", "4")]
    ]
    assert said(["a"], instruction="say: ", texts_are="prompts") == [[("user", "say: a")]]


def test_a_file_named_for_prompts_holds_prompts(tmp_path):
    (tmp_path / "my_Prompts.txt").write_text("hot?\n\nbig?\n")
    assert said(tmp_path / "my_Prompts.txt") == [[("user", "hot?")], [("user", "big?")]]


def test_a_chat_that_ends_with_the_user_keeps_its_answers_and_a_greeting_is_not_one():
    chat = [{"role": "assistant", "content": "Hello"}, *CHATTED, {"role": "user", "content": "thanks"}]
    for own in (dialect(), dialect("t5")):
        (pair,) = corpus_of([chat], own, open_chats=False).pairs([0])
        assert own.answer_text(pair.student.labels) == "cold"
    assert said([chat])[0][-1] == ("user", "thanks")


def test_chats_with_one_opening_are_different_rows():
    chats = [[*CHATTED, {"role": "user", "content": word}, CHATTED[1]] for word in ("up", "wet", " UP")]
    first, second, third = corpus_of(chats, dialect()).identities
    assert second != first == third


def test_todays_date_does_not_enter_a_row():
    own = dialect(template="{{ strftime_now('%Y') }}" + CHAT)
    assert own.text(corpus_of([CHATTED], own).rows[0].prompt).startswith("26 Jul 2024")


def test_documents_in_a_block_end_alike_in_both_tokenizers():
    student, teacher = dialect(template=None), dialect(spaces=True, template=None)
    block = tokens(student.answer("it is"), student.answer("up", ended=False))
    theirs, own_spans, their_spans = Bridge(student, teacher).align(block)
    (span,) = own_spans[block == student.end]
    assert theirs[their_spans == span].tolist() == [teacher.end] and (own_spans == span).sum() == 1


@pytest.mark.parametrize("column", ["text", "content"])
def test_a_corpus_with_a_source_column_is_raw_text(column):
    assert list(TextReader().read([{column: "a b", "source": "web"}], "data")) == [Document("data, row 0", "a b")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"body": "a", "id": "b"}, "no column of messages, prompts or texts. It has: body, id"),
        ({"prompt": "a", "output": "b", "answer": "c"}, "more than one possible completion column"),
        ({"messages": [*CHATTED, {"role": "tool", "content": "4"}]}, "row 0 has a message with the role 'tool'"),
        ({"prompt": "a", "text": "b"}, "Give --completion-column text if that is the answer"),
        ({"messages": "hello"}, "not a JSON list"),
        ({"prompt": "a", "answer": {"text": ["b"]}}, "where a text belongs"),
    ],
)
def test_faults_are_named(row, message):
    with pytest.raises(TuteeError, match=message):
        said([row])


@pytest.mark.parametrize("words", [{}, {"spaces": True}, {"spaces": True, "template": OTHER_TEMPLATE}])
def test_every_answer_and_its_end_token_are_supervised_and_nothing_else(words):
    chat = [*CHATTED, {"role": "user", "content": "big?"}, {"role": "assistant", "content": "it is small"}]
    own = dialect(**{"template": CHAT} | words)
    example = corpus_of([chat], own).pairs([0])[0].student
    end = "</s>" if "template" in words else "<|end|>"
    assert own.text(example.labels, True).replace(f"{end} ", end) == f"cold{end}it is small{end}"
    whole = own.tokenizer.apply_chat_template(chat, return_dict=False)
    assert [*example.ids, example.labels[-1]] == whole[: len(example.ids) + 1]
    assert example.labels.tolist() == [whole[place + 1] for place in example.places], "labels are shifted"


def test_the_end_token_is_supervised_though_it_is_the_padding_token():
    own = dialect(template=None)
    example = corpus_of([CHATTED], own).pairs([0])[0].student
    assert example.labels[-1] == own.tokenizer.pad_token_id == own.tokenizer.eos_token_id
    assert own.text(example.ids, True) == "hot?\ncold"


def test_examples_in_a_prompt_are_not_supervised_and_marks_in_an_answer_stay_text():
    own = dialect()
    rows = [{"prompt": [*CHATTED, CHATTED[0]], "completion": "a</s>b<|end|>"}]
    labels = corpus_of(rows, own).pairs([0])[0].student.labels
    assert own.answer_text(labels) == "a</s>b<|end|>" and np.isin(labels, own.stops).sum() == 1


def test_each_model_has_its_own_template_and_end_token():
    student, teacher = dialect(), dialect(template=OTHER_TEMPLATE)
    corpus = corpus_of([[{"role": "system", "content": "Hi."}, *CHATTED]], student, teacher)
    own, theirs, *_ = corpus.pairs([0])[0]
    assert student.text(own.ids, True).startswith("<|start|>system\nHi.")
    assert teacher.text(theirs.ids, True) == "<s>[ask] Hi.\n\nhot? [/ask] cold"
    assert (own.labels[-1], theirs.labels[-1]) == (student.end, teacher.end) == (5, 1)
    assert corpus.bridge.columns[[1, 5, 9]].tolist() == [5, 1, 9] and len(own.places) == len(theirs.places)


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=4), st.integers(4, 80))
@settings(derandomize=True, deadline=None)
def test_truncation_keeps_some_of_the_prompt_and_of_the_answer(turns, limit):
    contexts, answers = ([tokens(range(turn[side])) for turn in turns] for side in (0, 1))
    kept, replies = fitted(contexts, answers, limit)
    assert sum(map(len, kept + replies)) <= limit
    assert len(replies[0]) >= min(len(answers[0]), limit // 2) and len(kept[0]) >= min(len(contexts[0]), limit // 2)
    assert kept[0][-1] == contexts[0][-1] and replies[0].tolist() == answers[0][: len(replies[0])].tolist()


def test_an_answer_that_is_cut_has_no_end_token():
    own = dialect()
    corpus = corpus_of([{"prompt": "hot?", "completion": "cold " * 80}], own, length=30)
    assert own.end not in corpus.pairs([0])[0].student.labels and corpus.counts["truncated"] == 1


def test_tokenizers_are_told_apart_by_content_not_size():
    assert Bridge(dialect("llama"), dialect("qwen2")).shared, "heads of different sizes over one tokenizer"
    first, second = dialect(size=320), dialect(size=320, spaces=True)
    assert first.vocabulary == second.vocabulary and not Bridge(first, second).shared


@pytest.mark.parametrize("text", ["it is cold", "café über naïve", "寒い 东京 now", "up 👩‍🔬🙂 down", " a\n\n b ", "é"])
@pytest.mark.parametrize("spaces", [(False, True), (True, False), (False, False)])
def test_spans_hold_the_same_bytes_in_both_tokenizers(text, spaces):
    student, teacher = dialect(size=340, spaces=spaces[0]), dialect(size=300, spaces=spaces[1])
    answer = student.answer(text)
    theirs, own_spans, their_spans = Bridge(student, teacher).align(answer)
    assert set(own_spans) == set(their_spans) and (own_spans[-1] == own_spans).sum() == 1 and theirs[-1] == teacher.end
    for span in set(own_spans[:-1]):
        ours, other = student.text(answer[own_spans <= span]), teacher.text(theirs[their_spans <= span])
        assert ours.lstrip() == other.lstrip() and "\ufffd" not in ours
    assert len(set(own_spans)) > len(text.split())


def test_raw_text_is_packed_without_losing_a_token(tmp_path):
    own, lines = dialect(), prose(40)
    (tmp_path / "a.txt").write_text("\n\n".join(lines))
    for data, whole in ((lines, "</s>".join(lines)), (tmp_path / "a.txt", "\n\n".join(lines))):
        corpus = corpus_of(data, own, length=32)
        examples = [pair.student for pair in corpus.pairs(range(len(corpus.rows)))]
        assert own.text(np.concatenate([example.labels for example in examples]), True) == whole + "</s>"
        assert {len(example.ids) for example in examples[:-1]} == {31}


def test_lines_of_the_evaluation_text_are_left_out_of_training():
    own, line = dialect(), "please tell me now the word for this one and then that again and again"
    corpus = Corpus(own, None, 90, ".")
    corpus.read("eval_data", [Document("", f"{line}\nup")], True)
    corpus.read("data", [Document("", f"down\n{line}\nup")], False)
    assert own.text(corpus.rows[1].answers[0]) == "down\nup" and corpus.counts["overlapping_lines"] == 1


def test_masks_follow_berts_shares_and_spare_the_marks():
    block = tokens([2], np.full(20_000, 50), [1])
    example = masked(block, [1, 2, 3], 3, 300, [0])
    chosen = example.ids[example.places]
    assert len(chosen) == 3000 and (example.labels == 50).all()
    np.testing.assert_allclose([(chosen == 3).mean(), (chosen == 50).mean()], [0.8, 0.1], atol=0.02)


@pytest.mark.parametrize("kind", ["txt", "jsonl", "parquet"])
def test_a_large_corpus_streams(kind, tmp_path, monkeypatch):
    for module, name, value in [
        (read, "STREAMED_FROM_BYTES", 0),
        (read, "PART_CHARACTERS", 20_000),
        (read, "PART_ROWS", 5),
        (spool, "IN_MEMORY_BYTES", 1000),
    ]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr("tutee.tasks.language.DOCUMENTS_AT_ONCE", 1)
    own, path, peaks = dialect(), tmp_path / f"corpus.{kind}", []
    for count in (20, 20, 200):
        frame = pd.DataFrame({"text": [" ".join(prose(200))] * count})
        writers = {"parquet": frame.to_parquet, "jsonl": lambda to: frame.to_json(to, orient="records", lines=True)}  # noqa: B023
        writers.get(kind, lambda to: to.write_text("\n".join(frame.text)))(path)  # noqa: B023
        tracemalloc.start()
        corpus = corpus_of(path, own, length=2048, tmp=tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert corpus.sizes[:, 1].sum() > 300_000 and peaks[2] < 1.5 * peaks[1]


def test_a_fault_in_a_later_part_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(read, "STREAMED_FROM_BYTES", 0)
    monkeypatch.setattr(read, "PART_CHARACTERS", 100)
    (tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n' * 50 + "{broken\n")
    with pytest.raises(TuteeError, match="line 51, is not valid JSON"):
        said(tmp_path / "a.jsonl")
