"""The real SDKs against a loopback server."""

import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from api_server import FAULTS, Fault, prompt_of

import tutee
from tutee import TuteeError
from tutee.options import ApiOptions, CacheOptions
from tutee.teachers.chat import Request, said
from tutee.teachers.providers import Endpoint
from tutee.workflows import run_file
from tutee.workflows.buying import Account

KEY = "sk-a-secret-of-the-test"
providers = pytest.mark.parametrize("provider", ["openai", "anthropic"])


def chat_of(server, provider="openai", model="m", ledger=None, **options):
    url = server.url if provider == "openai" else server.root
    account = Account(ApiOptions.parse({"base_url": url, **options}), CacheOptions().cache_folder(), ledger)
    return account.chat(Endpoint(provider, model))


def requests(count, **settings):
    return [Request(said(f"row {number}"), 20, **settings) for number in range(count)]


def echo(body):
    return f"about {prompt_of(body)}"


def failing(*fault):
    def answer(body):
        raise Fault(*fault)

    return answer


@providers
def test_each_answer_is_bought_once_for_its_host_model_prompt_and_settings(serve, provider):
    server, other = serve(echo), serve(echo)
    for _ in range(2):
        replies = chat_of(server, provider).ask(requests(20) * 2)
        assert [reply.text for reply in replies] == [f"about row {number}" for number in range(20)] * 2
    assert len(server.bodies) == 20
    chat_of(server, provider, "another").ask(requests(1))
    chat_of(server, provider).ask(requests(1, temperature=0.5))
    chat_of(other, provider).ask(requests(1))
    assert (len(server.bodies), len(other.bodies)) == (22, 1)
    assert provider == "openai" or not any("temperature" in body for body in server.bodies)


def test_keys_of_paid_answers_never_change(serve):
    from tutee.teachers.prompted import Question

    request = Request(said(Question(["a", "b"], "Route.").about(["Hi"])), 25, choices=["a", "b"])
    assert [key[:8] for key, _ in chat_of(serve(echo))._attempts(request)] == ["f2d9424e", "207e7688", "84cf22d3"]


@providers
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_asked_again(serve, provider, fault):
    seen = Counter()

    def answer(body):
        seen[prompt_of(body)] += 1
        return failing(fault)(body) if prompt_of(body) == "row 1" and seen["row 1"] == 1 else echo(body)

    replies = chat_of(serve(answer), provider, request_timeout=0.5).ask(requests(3))
    assert [reply.text for reply in replies] == ["about row 0", "about row 1", "about row 2"]
    assert seen == {"row 0": 1, "row 1": 2, "row 2": 1}


@providers
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((401, f"Incorrect API key {KEY[:12]}***"), "refused the key.*_API_KEY is wrong"),
        ((404, f"no such model for {KEY}"), "does not know the model m"),
        ((429, "insufficient_quota"), "quota .* is used up"),
        ((400, "Your credit balance is too low"), "quota .* is used up"),
    ],
)
def test_what_cannot_succeed_stops_at_the_first_request(serve, monkeypatch, provider, fault, message):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", KEY)
    server = serve(failing(*fault))
    with pytest.raises(TuteeError, match=message) as raised:
        chat_of(server, provider).ask(requests(50))
    assert len(server.bodies) == 1
    assert KEY[:12] not in str(raised.value)


def test_a_row_that_the_server_rejects_is_left_out_and_many_end_the_run(serve):
    server = serve(lambda body: failing(400, "bad: temperature")(body) if prompt_of(body) == "row 0" else echo(body))
    for _ in range(2):
        assert [reply.flaw for reply in chat_of(server).ask(requests(3))] == ["not accepted", None, None]
    assert all("temperature" in body for body in server.bodies if prompt_of(body) != "row 0")
    with pytest.raises(TuteeError, match=r"failed on 2 requests in a row .*too long"):
        chat_of(serve(failing(400, "too long"))).ask(requests(50))


def test_no_more_is_spent_where_no_answer_is_a_label(serve):
    server = serve(lambda body: "Hard to say.")
    with pytest.raises(TuteeError, match=r"None of the first 20 answers .* 'Hard to say"):
        chat_of(server, concurrency=2).ask(requests(500, choices=["a", "b"]))
    assert len(server.bodies) < 100


def test_nor_where_every_answer_is_cut_off_or_a_writer_cannot_choose(serve):
    with pytest.raises(TuteeError, match="Raise --max-new-tokens"):
        chat_of(serve(lambda body: ("<think>So", {"finish_reason": "length"}))).ask(requests(100))
    (chat := chat_of(serve(echo))).ask(requests(1))
    with pytest.raises(TuteeError, match="None of the first 20 answers"):
        chat.ask(requests(100, choices=["a", "b"]))


def test_what_a_server_does_not_know_is_left_out_of_later_requests(serve):
    def answer(body):
        for name in ("logprobs", "response_format", "temperature", "max_tokens"):
            if name in body:
                raise Fault(400, f"Unsupported parameter: '{name}'")
        return "b"

    server = serve(answer)
    assert [own.chances for own in chat_of(server).ask(requests(10, choices=["a", "b"]))] == [{"b": 1.0}] * 10
    assert len(server.bodies) == 14
    assert server.bodies[-1]["max_completion_tokens"] == 20


@providers
def test_a_key_goes_to_the_named_host_and_into_no_file(serve, monkeypatch, provider):
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "-openai")
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY + "-anthropic")
    server, elsewhere = serve(lambda body: f"your key is {KEY}-{provider}"), serve(echo)
    chat_of(server, provider).ask(requests(1))
    assert [key.split()[-1] for key in server.keys] == [f"{KEY}-{provider}"]
    assert not any(KEY in path.read_text() for path in Path().rglob("*") if path.is_file())
    with pytest.raises(TuteeError, match="redirects elsewhere"):
        chat_of(serve(failing(307, "", {"Location": elsewhere.url})), provider).ask(requests(1))
    assert not elsewhere.bodies


def test_a_url_with_a_key_is_refused_and_a_run_file_alone_names_no_host(monkeypatch):
    with pytest.raises(TuteeError, match="cannot hold a key") as raised:
        Endpoint("openai", "m").url(f"http://me:{KEY}@127.0.0.1/v1")
    assert KEY not in str(raised.value)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    Path("run.yaml").write_text("teacher: openai:m\nbase_url: https://elsewhere.invalid/v1\n")
    with pytest.raises(TuteeError, match=r"would send OPENAI_API_KEY to elsewhere\.invalid"):
        run_file.merged("run.yaml", {})
    assert run_file.merged("run.yaml", {"base_url": "https://elsewhere.invalid/v1"})["teacher"] == "openai:m"


@providers
def test_max_requests_counts_retries_and_what_was_spent_before(serve, provider, tmp_path):
    draw = random.Random(0)
    server = serve(lambda body: failing(429)(body) if draw.random() < 0.3 else echo(body), 0.01)
    for most in (30, 30, 45):
        replies = chat_of(server, provider, ledger=tmp_path / "spent", max_requests=most).ask(requests(100))
        assert len(server.bodies) == most
    assert sum(not reply.flaw for reply in replies) == len(server.billed)


def test_max_cost_holds_with_requests_in_flight_and_is_nearly_used(serve):
    server = serve(lambda body: "x" * 80, 0.005)
    chat = chat_of(server, max_cost=1, input_price=100, output_price=1000, concurrency=32)
    chat.ask(requests(200))
    billed = sum(100 * read + 1000 * written for *_, read, written in server.billed) / 1e6
    assert 0.95 < billed <= 1
    assert chat.server.budget.figures()["cost"] == pytest.approx(billed)
    with pytest.raises(TuteeError, match="need both --input-price and --output-price"):
        chat_of(server, max_cost=1)


def test_a_damaged_or_torn_line_costs_only_itself(serve):
    server = serve(echo)
    chat_of(server).ask(requests(10))
    [path] = Path("cache").rglob("*.jsonl")
    path.write_bytes(path.read_bytes().replace(b"about row 3", b"about row 4")[:-9])
    assert [own.text for own in chat_of(server).ask(requests(10))] == [f"about row {n}" for n in range(10)]
    assert len(server.bodies) in (11, 12)


def test_clearing_the_cache_spares_paid_answers(serve):
    chat_of(serve(echo)).ask(requests(4))
    assert tutee.clear_cache() == []
    assert [(own["teacher"], own["rows"], own["paid"]) for own in tutee.list_cache()] == [("openai:m", 4, True)]
    assert len(tutee.clear_cache(paid=True)) == 1
    assert not list(Path("cache").rglob("*.jsonl"))


def test_with_faults_and_a_kill_no_row_is_lost_or_doubled(serve):
    draw, faulted = random.Random(1), Counter()

    def answer(body):
        if draw.random() < 0.2 and faulted[prompt_of(body)] < 2:
            faulted[prompt_of(body)] += 1
            raise Fault(draw.choice(FAULTS))
        return echo(body)

    server, prompts = serve(answer, 0.02), [f"row {number}" for number in range(300)]
    Path("prompts.txt").write_text("\n".join(prompts))
    given = {
        "data": "prompts.txt",
        "out": "rows.jsonl",
        "base_url": server.url,
        "request_timeout": 1,
        "concurrency": 16,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    with subprocess.Popen([sys.executable, "-m", "tutee", "synthesize", "--teacher=openai:m", *flags]) as process:
        while len(server.billed) < 150 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    funnel = tutee.synthesize("openai:m", **given)
    rows = [json.loads(line)["messages"] for line in Path("rows.jsonl").read_text().splitlines()]
    assert [[turn["content"] for turn in row] for row in rows] == [[own, f"about {own}"] for own in prompts]
    assert 300 <= sum(text is not None for _, text, *_ in server.billed) <= 300 + 16
    assert len(server.bodies) <= funnel["api"]["requests"] <= len(server.bodies) + 16
