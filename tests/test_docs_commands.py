"""Each page's shell commands, run in their order. Tiny models stand in for those named, and runs are cut short."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from api_server import Server
from diffusion_helpers import pixel_pipeline
from encoder_helpers import conll, tagged
from helpers import sentences
from language_helpers import prose, questions
from vision_helpers import write_folder

from tutee.cli import cli, main

ROOT = Path(__file__).parents[1]
ONLY_PARSED = ("scaling.md",)
"""Processes and vLLM servers have tests of their own."""


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.S)
    lines = (shlex.split(line, comments=True) for block in blocks for line in block.replace("\\\n", "").splitlines())
    return [words[1 : [*words, ">"].index(">")] for words in lines if words[:1] == ["tutee"]]


PAGES = {
    page.name: found for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if (found := commands(page))
}


def write_files():
    texts, words, chats = sentences(120), tagged(60), questions(40)
    for number, name in enumerate(("reviews", "test", "labelled", "new", "more", "tickets")):
        part = texts[20 * number :][:20]
        (part if number < 3 else part[["text"]]).to_csv(f"{name}.csv", index=False)
    prompts = [chat["prompt"] for chat in chats]
    lines = {
        ("news.conll", "tagged.conll"): [conll(words[:40])],
        ("news.txt", "sentences.txt"): [" ".join(row["tokens"]) for row in words[40:]],
        ("chats.jsonl", "test.jsonl"): list(map(json.dumps, chats)),
        ("prompts.jsonl", "seeds.jsonl"): [json.dumps({"prompt": text}) for text in prompts],
        ("passages.jsonl",): [json.dumps({"passage": text}) for text in texts.text[:40]],
        ("prompts.txt", "english.txt", "topics.txt", "rules.txt"): prompts,
    }
    for names, content in lines.items():
        for name in names:
            Path(name).write_text("\n".join(content) + "\n")
    for name in ("photos", "new", "images"):
        write_folder(Path(name), 6)
    pixel_pipeline().save_pretrained("pipeline")


def answer(body):
    return "other" if "logprobs" in body else f"1. {prose(1, len(str(body)))[0]}"


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_run(page, request, capsys, monkeypatch):
    if page in ONLY_PARSED:
        assert all(cli.commands[verb].make_context(verb, words).params for verb, *words in PAGES[page])
        return
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)
    monkeypatch.setattr("tutee.tallies.RESAMPLES", 10)
    write_files()
    fixture = request.getfixturevalue

    def stand_in(name):
        """What takes a model's place, and the options that a short run of it needs."""
        short, cut = ["--max-new-tokens=6", "--generations=2"], ["--kept-layers=0"]
        for pattern, make in {
            "sst-2|^TEACHER$": lambda: (fixture("text_teacher"), []),
            "MiniLM": lambda: (fixture("text_student"), []),
            "SmolLM2|^BIG$|^SMALL$": lambda: (fixture("chat_teacher"), short),
            "t5-small": lambda: (fixture("t5_teacher"), short + cut),
            "NER": lambda: (fixture("tagger"), cut),
            "e5-small": lambda: (fixture("embedder"), cut),
            "vit-base": lambda: (fixture("image_teacher"), ["--student", fixture("image_teacher")]),
            "ddpm": lambda: ("pipeline", ["--teacher-steps=8", "--generations=2"]),
            "MODEL$": lambda: (name if ":" in name else "openai:MODEL", []),
        }.items():
            if re.search(pattern, name):
                return make()
        return name, []

    with Server(answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.root)
        monkeypatch.setattr("tutee.workflows.student.DEFAULT_TEXT_STUDENT", fixture("text_student"))
        for verb, *words in PAGES[page]:
            if words[:1] == ["student"] and page in ("export.md", "models.md"):  # it comes from an earlier page
                shutil.rmtree("student", ignore_errors=True)
                shutil.copytree(fixture("chat_teacher" if "gguf" in words else "text_teacher"), "student")
            assert shortened(verb, words, stand_in) == 0, capsys.readouterr().err


def shortened(verb, words, stand_in):
    line = re.sub(r" --speedup \d| \[.*\]", "", f" {shlex.join(words)}".replace("'[", "[").replace("]'", "]"))
    words, needs = zip(*map(stand_in, shlex.split(line.replace("5000", "3").replace("50,200", "5"))), strict=True)
    extra = {
        "train": ["--steps=2", "--overwrite", *(flag for own in needs for flag in own)],
        "study": ["--steps=2", "--kept-layers=0", "--teacher-weight=0.5"],
        "export": ["--data=prompts.txt" if "gguf" in words else "--data=news.txt", "--min-agreement=0.5"],
    }
    with pytest.raises(SystemExit) as end:
        main([verb, *map(str, words), *map(str, extra.get(verb, ()))])
    return end.value.code
