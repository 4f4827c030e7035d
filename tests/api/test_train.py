import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from api_server import prompt_of, text_of
from helpers import GOOD, sentences
from language_helpers import OPPOSITES, model_and_tokenizer, questions

import tutee
from tutee import TuteeError
from tutee.cli import main
from tutee.data.inputs import hashed
from tutee.data.spread import spread_order

ROUTE = {"labels": "negative,positive", "instruction": "Judge it.", "quiet": True, "control": False}


def sentiment(body):
    return json.dumps({"label": "positive" if set(text_of(body).split()) & set(GOOD) else "negative"})


def opposite(body):
    return f"it is {OPPOSITES[prompt_of(body).split()[-1]]}"


def test_one_command_replaces_an_api(serve, text_student, capsys):
    server = serve(sentiment)
    sentences(300)[["text"]].to_csv("tickets.csv", index=False)
    sentences(60, seed=5).to_csv("test.csv", index=False)
    command = ["train", "--teacher=openai:gpt4", f"--base-url={server.url}", "--labels=negative,positive"]
    command += ["--instruction=Judge it.", "--data=tickets.csv", "--eval-data=test.csv", f"--student={text_student}"]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--dry-run", "--input-price=1", "--output-price=2"])
    assert "would get 360 requests" in capsys.readouterr().out
    assert not server.bodies
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--out=router", "--steps=150", "--learning-rate=3e-3"])
    report = json.loads(Path("router/report.json").read_text())
    assert report["models"]["teacher"]["score"] == 1
    assert report["models"]["teacher"]["latency_ms"] > 0
    assert report["models"]["student"]["score"] > 0.9
    assert report["teacher_rows_computed"] == report["api"]["requests"] == len(server.bodies) == 360
    again = tutee.train("router/run.yaml", out="again", steps=1).report
    judged = tutee.evaluate("router", "test.csv", "openai:gpt4", base_url=server.url)
    assert (again["teacher_rows_computed"], judged["models"]["teacher"]["score"], len(server.bodies)) == (0, 1, 360)
    given = {"fallback": "openai:gpt4", "base_url": server.url, "threshold": 1, "max_requests": 2}
    answers = tutee.predict("router", sentences(5, seed=8), **given)
    assert Counter(row["model"] for row in answers) == {"teacher": 2, "student": 3}


def test_an_answer_outside_the_labels_is_asked_again_then_counted_and_left_out(serve, text_student):
    def answer(body):
        stubborn, reminded = "plot" in text_of(body).split()[:1], "nothing else" in prompt_of(body)
        return "It is not negative" if stubborn or ("film" in text_of(body) and not reminded) else sentiment(body)

    rows = sentences(150)[["text"]]
    lost = int(rows.text.str.startswith("plot").sum())
    report = tutee.distill("anthropic:c", text_student, data=rows, base_url=serve(answer).root, steps=2, **ROUTE).report
    assert report["api"]["left_out"] == {"outside the labels": lost}
    assert sum(report["rows"][side] for side in ("train", "validation", "eval")) == 150 - lost < 150
    assert f"answers to {lost} rows were left out" in str(report)


def test_a_spent_budget_trains_on_what_there_is_and_keeps_every_label(serve, text_student):
    server, rows = serve(sentiment), sentences(600)
    given = {"data": rows[:200], "unlabelled": rows[200:], "base_url": server.url, "steps": 2, **ROUTE}
    report = tutee.distill("openai:m", text_student, max_requests=100, **given).report
    assert len(server.bodies) == 100
    assert (report["rows"]["eval"], report["rows"]["labelled"]) == (20, 160)
    assert report["teacher_check"]["rows"] == 10
    assert "The budget ended with 500 rows not asked." in report["verdict"]
    tutee.distill("openai:m", text_student, max_requests=50, **given)
    assert len({prompt_of(body) for body in server.bodies}) == len(server.bodies) == 150
    with pytest.raises(TuteeError, match=r"No evaluation row has an answer.*Raise --max-requests"):
        tutee.distill("openai:other", text_student, max_requests=0, **given)


def test_a_resumed_run_counts_what_it_spent_and_trains_anew_on_more(serve, text_student, monkeypatch):
    server = serve(sentiment)
    given = {"data": sentences(300)[["text"]], "base_url": server.url, "steps": 2, "out": "out", **ROUTE}
    with monkeypatch.context() as broken:
        broken.setattr("tutee.workflows.train.run_figures", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                tutee.distill("openai:m", text_student, max_requests=40, **given)
            assert len(server.bodies) == 40
    report = tutee.distill("openai:m", text_student, max_requests=80, **given).report
    assert report["api"]["requests"] == len(server.bodies) == 80
    assert report["rows"]["train"] > 50


def test_rows_are_bought_for_spread_whatever_the_order_of_the_file():
    subjects = ["my parcel is late", "refund the payment", "change password", "a broken screen", "cancel my plan"]
    texts = [f"{subjects[0]} {n % 3 * 'again '}{n}" for n in range(200)] + subjects[1:] * 2
    first = [[own[row] for row in spread_order(own, hashed(map(str.encode, own), ""))] for own in (texts, texts[::-1])]
    assert first[0] == first[1]
    assert sorted(first[0]) == sorted(texts)
    assert np.isin(subjects[1:], first[0][:40]).all()


def test_prompts_in_and_a_student_out_without_cut_off_answers_or_refusals(serve):
    def answer(body):
        first = prompt_of(body).split()[0]
        return {"now": ("it is", {"finish_reason": "length"}), "me": "I'm sorry, but I can't."}.get(first) or opposite(
            body
        )

    server, prompts = serve(answer), [row["prompt"] for row in questions(300)]
    given = {"data": prompts, "base_url": server.url, "quiet": True, "learning_rate": 6e-3, "batch_size": 16}
    student = model_and_tokenizer("llama")
    assert tutee.distill("openai:m", student, dry_run=True, **given)["requests"] == 300
    report = tutee.distill("openai:m", student, steps=150, out="out", **given).report
    starts = Counter(prompt.split()[0] for prompt in prompts)
    assert report["api"]["left_out"] == {"cut-off": starts["now"], "refused": starts["me"]}
    assert (report["metric"], report["reference"]) == ("rouge-l", "teacher")
    assert report["models"]["student"]["scores"]["exact-match"] > 0.8
    assert tutee.predict("out", ["now hot"])[0]["completion"] == "it is cold"
    judged = tutee.evaluate("out", questions(300)[:20], "openai:m", base_url=server.url)
    assert (judged["models"]["teacher"]["score"], len(server.bodies)) == (1, 300)
    assert "openai:m" in Path("out/report.html").read_text()


def test_where_the_data_has_answers_they_train_the_control(serve):
    given = {"data": questions(60), "base_url": serve(opposite).url, "steps": 2, "max_new_tokens": 6, "quiet": True}
    report = tutee.distill("openai:m", model_and_tokenizer("llama"), **given).report
    assert report["models"]["control"]
    assert "sequence-level" in report["method"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"labels": "one"}, "Name two or more"),
        ({"labels": "a,A"}, "differ in more than their case"),
        ({"labels": "a,b", "multi_label": True}, "take an NLI model"),
        ({"labels": "a,b", "mixtures": 10}, "--mixtures does nothing here"),
        ({"labels": "a,b", "data": sentences(30)}, "is not one of the classes a, b"),
        ({"labels": "a,b", "student": "openai:small"}, "can only be a teacher"),
        ({"labels": "a,b", "base_url": "localhost:80"}, "must be a URL"),
        ({"data": sentences(30)}, "Name the classes with --labels"),
        ({"on_policy": 0.5}, "--on-policy needs the teacher's probabilities"),
        ({"task": "image-classification"}, "cannot teach image-classification"),
    ],
)
def test_a_mistake_costs_no_request(serve, text_student, given, message):
    server = serve(sentiment)
    with pytest.raises(TuteeError, match=message):
        tutee.distill(
            "openai:m", **{"student": text_student, "data": sentences(30)[["text"]], "base_url": server.url} | given
        )
    assert not server.bodies
