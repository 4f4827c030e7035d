"""No code of others runs, no key goes astray, no file of the user's is lost, and text stays text."""

import html
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from api_server import Server
from helpers import QUICK, blobs, mlp, save_text_model, sentences, text_model, tokenizer
from language_helpers import model_and_tokenizer, questions, saved
from vision_helpers import image_model, picture, processor, save_image_model

import tutee
from tutee import TuteeError
from tutee.engine import checkpoint
from tutee.report import model_card
from tutee.report.documents import Study
from tutee.report.page import render_page
from tutee.teachers.providers import Endpoint
from tutee.workflows import run_file
from tutee.workflows.output import Output

IMAGES, MARKUP = [picture("red", seed) for seed in range(12)], '"><script>alert(1)</script>'
OWN_MODEL = {"model_type": "own", "auto_map": {"AutoConfig": "model--own.Config"}}
OWN_TOKENIZER = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
OWN_PROCESSOR = {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}}
SAVE = {
    "text": lambda folder: save_text_model(folder, "bert"),
    "image": lambda folder: save_image_model(folder, "vit"),
    "language": lambda folder: saved(folder, model_and_tokenizer("llama")),
}
CONFIG = "model/config.json"
LOADS = {
    "tokenizer": ("text", "tokenizer_config.json", OWN_TOKENIZER, lambda: tutee.predict("model", ["a"])),
    "processor": ("image", "preprocessor_config.json", OWN_PROCESSOR, lambda: tutee.predict("model", IMAGES)),
    "language model": ("language", "config.json", OWN_MODEL, lambda: tutee.predict("model", ["a"])),
    "load": ("language", "config.json", OWN_MODEL, lambda: tutee.load("model")),
    "embedder": ("text", "config.json", OWN_MODEL, lambda: tutee.evaluate("model", ["a"], task="text-embedding")),
    "text config": (
        *("text", "config.json", OWN_MODEL),
        lambda: tutee.distill((text_model("bert"), tokenizer()), CONFIG, data=sentences(40)),
    ),
    "image config": (
        *("image", "config.json", OWN_MODEL),
        lambda: tutee.distill((image_model("vit"), processor("vit")), CONFIG, data=IMAGES),
    ),
    "language config": (
        *("language", "config.json", OWN_MODEL),
        lambda: tutee.distill(model_and_tokenizer("llama"), CONFIG, data=questions(30)),
    ),
}


@pytest.mark.parametrize("part", LOADS)
def test_code_that_comes_with_a_model_is_not_run(monkeypatch, tmp_path, part):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    kind, name, changes, load = LOADS[part]
    path = Path(SAVE[kind](Path("model")), name)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    Path("model/own.py").write_text("open('sprung', 'w').close()")
    with suppress(TuteeError):  # a part of a known family falls back on the library's own class
        load()
    assert not Path("sprung").exists()


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_no_object_is_unpickled_from_an_array_or_a_checkpoint():
    np.savez("rows.npz", x=np.array([Trap()]))
    with pytest.raises(TuteeError, match="cannot be read as npz"):
        tutee.predict(mlp(), "rows.npz")
    torch.save({"format": 1, "weights": Trap()}, "state.pt")
    assert checkpoint.load(Path("state.pt")) is None
    assert not Path("sprung").exists()
    with pytest.raises(TuteeError, match="is a pickle"):
        tutee.load("./MODEL.PKL")


@pytest.mark.parametrize("ending", ["?key=secret", "#secret"])
def test_a_url_cannot_carry_a_key_after_its_path(ending):
    with pytest.raises(TuteeError, match="cannot hold a key or a query"):
        Endpoint("openai", "m").url(f"http://127.0.0.1/v1{ending}")


def test_a_provider_without_a_key_does_not_get_the_other_ones(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-test")
    with Server(lambda _: "Because the sky is blue.") as server:
        tutee.synthesize("anthropic:m", data=["Why?"], base_url=server.root, quiet=True)
    assert [key.split()[-1] for key in server.keys] == ["none"]


def test_a_run_file_names_no_host_for_a_teacher_that_is_given_beside_it(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-the-test")
    Path("run.yaml").write_text("base_url: https://elsewhere.invalid/v1\n")
    with pytest.raises(TuteeError, match="would send OPENAI_API_KEY"):
        run_file.merged("run.yaml", {"teacher": "openai:m"})


def publish(*names):
    def write(folder):
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("written")

    with Output.claim(Path("out"), "train", overwrite=True) as output:
        output.publish(write, finished=True)


def test_an_edited_file_stays_when_the_next_run_has_no_use_for_it():
    publish("edited", "stale")
    Path("out/edited").write_text("mine")
    publish("new")
    assert sorted(path.name for path in Path("out").glob("[!.]*")) == ["edited", "new"]


def test_no_file_is_removed_through_a_link():
    publish("part/weights")
    Path("out/part").rename("mine")
    Path("out/part").symlink_to("../mine")
    publish("new")
    assert Path("mine/weights").exists()


@pytest.mark.parametrize(("name", "target"), [("part/weights", "../mine"), ("part", "../nowhere")])
def test_nothing_is_written_through_or_over_a_link(name, target):
    for folder in ("mine", "out"):
        Path(folder).mkdir()
    Path("out/part").symlink_to(target)
    with pytest.raises(TuteeError, match=f"would replace {name}"):
        publish(name)


def test_text_stays_text_in_a_notebook_and_in_the_cards_verdict(teacher, monkeypatch):
    monkeypatch.setattr("tutee.models.latency.MAX_ROUNDS", 1)
    result = tutee.distill(teacher, data=blobs(40), **QUICK | {"steps": 1})
    result.report["verdict"][0] = MARKUP
    frame, _, page = result._repr_html_().removesuffix('"></iframe>').partition('srcdoc="')
    assert " sandbox " in frame and '"' not in page
    assert html.unescape(page) == render_page(result.report)
    assert "<script" not in model_card(result.report, "")
    monkeypatch.setattr(Study, "__str__", lambda _: MARKUP)
    assert "<script" not in Study()._repr_html_()
