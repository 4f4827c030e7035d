import json
import random
import re
from pathlib import Path

import pytest
from api_server import prompt_of
from language_helpers import QUICK, model_and_tokenizer, questions

import tutee
from tutee import TuteeError
from tutee.cli import main
from tutee.synthesis.drafts import without_preamble
from tutee.synthesis.self_instruct import listed_tasks
from tutee.synthesis.textbook import fault
from tutee.teachers.chat import Reply


def words(seed, count=40):
    draw = random.Random(seed)
    return " ".join(f"w{draw.randrange(5000)}" for _ in range(count))


def read(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def test_each_filter_rejects_its_rows_and_the_rest_is_read_by_train(serve, capsys):
    answers = {
        "good": words(0) + " \u2028 é",
        "empty": " ",
        "refused": "I'm sorry, but I can't help with that.",
        "cut-off": (words(1), {"finish_reason": "length"}),
        "repetition": "it goes on and " * 12,
        "overlap": f"{words(2)} {words(3, 10)}",
        "checker": "wrong " + words(4),
        "near-duplicate": words(0) + " more",
        "judge": "poor " + words(5),
        "fine": words(6),
    }

    def answer(body):
        return answers[prompt_of(body)] if body["model"] == "m" else "2" if "poor" in prompt_of(body) else "5"

    server = serve(answer)
    Path("prompts.txt").write_text("\n".join([*answers, "good", "held out"]))
    Path("test.jsonl").write_text(json.dumps({"question": "Held out!", "answer": words(3)}))
    Path("own_check.py").write_text("def right(row):\n    return 'wrong' not in row['completion']\n")
    command = ["synthesize", "--teacher=openai:m", "--judge=openai:j", f"--base-url={server.url}", "--data=prompts.txt"]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--eval-data=test.jsonl", "--checker=own_check.py:right", "--out=rows.jsonl"])
    assert re.search(r"made +12\n.*judge +1 +2\n", capsys.readouterr().out, re.S)
    reasons = {row["messages"][0]["content"]: row["reason"] for row in read("rows.rejected.jsonl")}
    assert reasons == {name: name for name in list(answers)[1:-1]} | {"good": "duplicate", "held out": "overlap"}
    assert "held out" not in map(prompt_of, server.bodies)
    assert read("rows.jsonl")[0] == {
        "messages": [{"role": "user", "content": "good"}, {"role": "assistant", "content": answers["good"]}],
        "origin": {"method": "answer", "teacher": "openai:m", "source": "prompts.txt, line 1", "score": 5.0},
        "model_written": True,
    }
    pair = model_and_tokenizer("llama")
    assert tutee.distill(pair, pair, data="rows.jsonl", eval_data=questions(4), **QUICK).report["rows"]["labelled"] == 2


def test_a_template_that_all_prompts_share_makes_no_duplicate_and_no_overlap():
    rows, held = (
        [{"prompt": f"{words(0, 80)}: {words(n, 4)}", "completion": "yes"} for n in part]
        for part in (range(1, 30), range(29, 35))
    )
    funnel = tutee.synthesize(data=rows, eval_data=held)
    assert (funnel["rows"], funnel["rejected"]) == (rows[:-1], {"overlap": 1})


def test_questions_on_one_passage_stay_and_a_short_evaluation_prompt_goes():
    rows = [{"prompt": f"{words(n // 3, 120)} {words(n, 2)}?", "completion": words(n, 3)} for n in range(9)]
    asked = [{"prompt": f"What is {thing}?", "completion": "This."} for thing in ("a quark", "a tree", "snow")]
    funnel = tutee.synthesize(data=[*rows, asked[0]], eval_data=asked)
    assert (funnel["rows"], funnel["rejected"]) == (rows, {"overlap": 1})


def test_only_words_about_an_answer_are_dropped_from_its_start():
    assert without_preamble("Sure! Here is the text:\n\nRain falls.") == "Rain falls."
    assert without_preamble(kept := "Of course not! It is deadly. Open a window.") == kept


def test_self_instruct_keeps_new_tasks_and_a_longer_run_buys_only_the_rest(serve):
    seeds = [words(f"seed {n}", 10) for n in range(12)]

    def answer(body):
        if "numbered list" not in (prompt := prompt_of(body)):
            return words(prompt)
        assert len(re.findall(r"(?m)^\d\. ", prompt)) == 8
        return f"Here:\n1. {words(prompt, 9)}\n2. {seeds[0]} please\n3) **Title**: {words(prompt + '!', 9)}\n\nEnjoy!"

    server = serve(answer)
    short, long = (tutee.synthesize("openai:m", seed_tasks=seeds, count=n, base_url=server.url) for n in (10, 60))
    assert (short["kept"], long["kept"], long["rows"][:10]) == (10, 60, short["rows"])
    assert all(re.fullmatch(r"(w\d+ ?){9}", row["messages"][0]["content"]) for row in long["rows"])
    assert long["rejected"]["similar task"] >= 29
    shown = "".join(prompt for prompt in map(prompt_of, server.bodies) if "numbered list" in prompt)
    assert any(row["messages"][0]["content"] in shown for row in long["rows"])
    again = tutee.synthesize("openai:m", seed_tasks=seeds, count=60, base_url=server.url)
    assert (again["api"]["requests"], again["rows"]) == (0, long["rows"])


def test_a_task_that_was_cut_off_is_dropped():
    assert listed_tasks(Reply("1. Sort these:\n- b\n- a\n2. Name th", "cut-off")) == ["Sort these:\n- b\n- a"]


@pytest.mark.parametrize("source", [{"seed_tasks": ["name a big cat"]}, {"topics": ["cats"]}])
@pytest.mark.parametrize("reply", ["1. Tell me about the old town hall", "No."])
def test_it_ends_when_the_teacher_yields_nothing_new(serve, source, reply):
    server = serve(lambda body: reply)
    funnel = tutee.synthesize("openai:m", count=1000, base_url=server.url, **source)
    assert funnel["kept"] <= 1
    assert "yields nothing new" in str(funnel)
    assert len(server.bodies) < 200


def test_the_student_drafts_and_the_teacher_criticises_and_revises(serve):
    def answer(body):
        prompt = prompt_of(body)
        return (
            "rude draft"
            if body["model"] == "s"
            else "Here is a better answer:\nkind"
            if "too rude" in prompt
            else "too rude"
        )

    server = serve(answer)
    Path("rules.md").write_text("# Rules\r\n- Be kind.\r\n\r\n2. Be {brief}.\r\n", encoding="utf-8-sig")
    given = {"data": ["hi"], "principles": "rules.md", "student": "openai:s", "base_url": server.url}
    assert tutee.synthesize("openai:t", dry_run=True, **given)["requests"] == 3
    [row] = tutee.synthesize("openai:t", **given)["rows"]
    assert [turn["content"] for turn in row["messages"]] == ["hi", "kind"]
    assert (row["origin"]["draft"], row["origin"]["critique"]) == ("rude draft", "too rude")
    assert all(
        "- Be kind.\n- Be {brief}." in prompt_of(own) and "rude draft" in prompt_of(own) for own in server.bodies[1:]
    )


def test_texts_on_topics_vary_and_a_budget_ends_with_what_it_bought(serve):
    server, draw = serve(lambda body: f"Problem 1 {words(draw.random())} Answer: 2"), random.Random(0)
    given = {"topics": ["cats", "rain"], "styles": "textbook,maths", "count": 100, "base_url": server.url}
    funnel = tutee.synthesize("openai:m", max_requests=20, out="texts.jsonl", **given)
    assert len(rows := read("texts.jsonl")) == len(server.bodies) == 20
    assert len({(row["origin"]["method"], row["origin"]["source"]) for row in rows}) == 4
    assert "budget is spent" in str(funnel)


@pytest.mark.parametrize(
    ("style", "text", "sound"),
    [
        ("code", "```python\ndef f():\n    return 1\n```", True),
        ("code", "```python\ndef f(:\n```", False),
        ("code", "Write a loop.", False),
        ("maths", "Problem: 2 and 3. Answer: 5", True),
        ("maths", "Problem: 7 hens.\nSolution: 7 * 12 = 82.\nAnswer: 82", False),
        ("maths", "Problem: 7 hens.\nSolution: 2 + 7 * 12 = 86\n10 / 3 = 3.33\n1 / 4 = 25%", True),
        ("maths", "Problem: what is 2 and 3?", False),
    ],
)
def test_exercises_are_checked_for_their_form(style, text, sound):
    assert (fault(style, text) is None) == sound


def test_a_local_model_writes_and_judges(chat_teacher):
    rows = questions(8, seed=3)
    funnel = tutee.synthesize(
        chat_teacher, data=rows, max_new_tokens=12, checker=lambda row: row["completion"] == row["reference"]
    )
    assert funnel["kept"] >= 7
    assert tutee.synthesize(chat_teacher, data=rows, max_new_tokens=1)["rejected"] == {"cut-off": 8}


def test_only_its_own_file_is_replaced_and_only_when_told():
    given = {"data": questions(3), "out": "rows.jsonl"}
    Path("rows.rejected.jsonl").write_text("mine")
    with pytest.raises(TuteeError, match="did not write"):
        tutee.synthesize(overwrite=True, **given)
    Path("rows.rejected.jsonl").unlink()
    tutee.synthesize(**given)
    with pytest.raises(TuteeError, match=r"rows\.jsonl holds a finished run"):
        tutee.synthesize(**given)
    assert tutee.synthesize(overwrite=True, **given)["kept"] == len(read("rows.jsonl")) == 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "Give --data with prompts"),
        ({"topics": ["a"]}, "--count is needed"),
        ({"topics": [" "], "count": 1}, "--topics must hold one or more lines"),
        ({"data": ["a"], "principles": ["b"]}, "needs a --student"),
        ({"data": ["a"], "styles": "code"}, "--styles does nothing here"),
        ({"data": ["a"], "out": "rows.csv"}, "must name a .jsonl file"),
        ({"data": ["a"], "checker": lambda row: row["missing"]}, "--checker failed on data, row 0"),
    ],
)
def test_mistakes_are_named(serve, given, message):
    with pytest.raises(TuteeError, match=message):
        tutee.synthesize("openai:m", base_url=serve(lambda body: "fine").url, **given)
