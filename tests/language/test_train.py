import copy
import gc
import json
import shutil
import weakref
from collections import namedtuple

import pytest
import torch
import transformers
import yaml
from language_helpers import CHAT, FAMILIES, QUICK, model_and_tokenizer, prose, questions, saved, tokenizer

import tutee
from tutee import TuteeError, cli
from tutee.engine import fit
from tutee.models.loading import AUTO_CLASSES
from tutee.teachers.language import LanguageTeacher
from tutee.workflows.language import student

ROWS, HELD = questions(60), questions(12, seed=5)
GIVEN = {"data": ROWS, "eval_data": HELD, "student_layers": 1, "teacher_weight": 0.5, "control": False, **QUICK}


def weights(result):
    return torch.cat([parameter.flatten() for parameter in result.student.parameters()])


def right(answers, rows):
    return sum(answer["completion"] == row["completion"] for answer, row in zip(answers, rows, strict=True)) / len(rows)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_and_loads_without_tutee(family, tmp_path):
    kind, (teacher, words) = FAMILIES[family][0], model_and_tokenizer(family, layers=3)
    before = copy.deepcopy(teacher.state_dict())
    given = GIVEN | {"student_layers": 2, "control": True}
    if kind == "masked-lm":
        given |= {"data": prose(200), "eval_data": prose(30, seed=5), "generations": None, "max_new_tokens": None}
    result = tutee.distill((teacher, words), out="out", **given)
    loaded = getattr(transformers, AUTO_CLASSES[kind]).from_pretrained("out")
    torch.testing.assert_close(loaded.state_dict(), result.student.state_dict())
    torch.testing.assert_close(teacher.state_dict(), before)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["task"] == kind and report["models"]["control"]["score"] > 1
    assert any("plain path" in note for note in report["notes"]) == (family == "bloom")
    assert "perplexity" in str(result.report) and "KL from the teacher" in (tmp_path / "out/report.html").read_text()


def test_the_reports_figures_are_those_of_plain_transformers(chat_teacher):
    result = tutee.distill(chat_teacher, **GIVEN)
    models = [transformers.AutoModelForCausalLM.from_pretrained(chat_teacher), result.student]
    logs, labels = [[], []], []
    for row in HELD:
        prompt = result.tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True
        )
        answer = result.tokenizer(row["completion"] + "<|end|>")["input_ids"]
        labels += answer
        for model, own in zip(models, logs, strict=True):
            own.append(model(torch.tensor([prompt["input_ids"] + answer])).logits[0, -len(answer) - 1 : -1].detach())
    theirs, own = (torch.cat(parts).log_softmax(-1) for parts in logs)
    nats = -own[range(len(labels)), labels].sum()
    expected = {
        "perplexity": (nats / len(labels)).exp(),
        "bits-per-byte": nats / 0.693147 / sum(len(row["completion"]) for row in HELD),
        "kl": (theirs.exp() * (theirs - own)).sum(-1).mean(),
        "agreement": (theirs.argmax(-1) == own.argmax(-1)).float().mean(),
    }
    found = result.report["models"]["student"]["scores"]
    assert {name: found[name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-3
    )


def test_a_trained_student_answers_and_stops_also_in_the_model_cards_code(chat_teacher, tmp_path, capsys, monkeypatch):
    given = GIVEN | {"data": questions(200), "steps": 60, "batch_size": 16, "max_new_tokens": 20}
    report = tutee.distill(chat_teacher, out="out", **given).report
    assert right(tutee.predict("out", HELD), HELD) >= 0.9
    assert report["samples"][0]["answers"]["teacher"] == report["samples"][0]["reference"]
    card = (tmp_path / "out/README.md").read_text()
    assert HELD[0]["prompt"] not in card
    monkeypatch.chdir("out")
    exec(card.split("```python")[1].split("```")[0].replace("A prompt.", "tell me hot"), {})
    assert capsys.readouterr().out == "it is cold\n"


def test_a_student_learns_its_own_end_token_from_the_teachers(chat_teacher):
    student = model_and_tokenizer("gpt2", words=tokenizer(template=None))
    given = GIVEN | {"student_layers": None, "steps": 60, "batch_size": 16, "teacher_weight": 1, "learning_rate": 0.01}
    result = tutee.distill(chat_teacher, student, **given)
    ids = result.tokenizer.apply_chat_template([{"role": "user", "content": "now wet"}], return_tensors="pt")
    written = result.tokenizer.decode(result.student.generate(**ids, max_new_tokens=20)[0])
    assert written.startswith("now wet\nit is ") and written.endswith("</s>") and len(written.split()) == 5


@pytest.mark.parametrize("loss", ["forward-kl", "reverse-kl", "jsd", "skew-kl"])
def test_each_loss_brings_the_student_closer(chat_teacher, loss):
    result = tutee.distill(chat_teacher, **GIVEN | {"loss": loss, "teacher_weight": 1, "steps": 15})
    first, *_, last = result.report["training"]["student"]["validations"]
    assert last["loss"] < 0.7 * first["loss"]


@pytest.mark.parametrize("extra", [{}, {"cosine_weight": 1.0}, {"teacher_cache": "sampled"}, {"on_policy": 0.5}])
def test_accumulation_does_not_change_the_result(chat_teacher, extra):
    given = GIVEN | extra | {"optimizer": "sgd", "learning_rate": 0.05, "validation_share": 0}
    whole, split = (weights(tutee.distill(chat_teacher, micro_batch_size=rows, **given)) for rows in (None, 1))
    torch.testing.assert_close(whole, split, atol=1e-5, rtol=0)


def test_the_teacher_is_paid_once_and_a_live_one_teaches_the_same(chat_teacher):
    given = GIVEN | {"optimizer": "sgd", "learning_rate": 0.05}
    first, second, live = (tutee.distill(chat_teacher, teacher_cache=how, **given) for how in (None, None, "none"))
    assert first.report["teacher_rows_computed"] > 0 == second.report["teacher_rows_computed"]
    assert torch.equal(weights(first), weights(second))
    torch.testing.assert_close(weights(first), weights(live), atol=1e-5, rtol=0)
    assert {entry["holds"] for entry in tutee.list_cache()} == {"last hidden states", "answers"}
    assert tutee.clear_cache() and not tutee.list_cache()


def test_a_damaged_cache_is_filled_again(chat_teacher, tmp_path):
    first = tutee.distill(chat_teacher, **GIVEN)
    for path in tmp_path.glob("cache/teachers/*/*.arrow"):
        path.write_bytes(path.read_bytes()[:-40])
    assert torch.equal(weights(first), weights(tutee.distill(chat_teacher, **GIVEN)))


def test_the_sampled_cache_takes_under_64_bytes_a_token(chat_teacher):
    given = GIVEN | {"data": prose(800), "eval_data": prose(20, seed=5), "steps": None, "epochs": 1, "batch_size": 32}
    report = tutee.distill(chat_teacher, teacher_cache="sampled", **given).report
    (entry,) = (entry for entry in tutee.list_cache() if entry["holds"] == "sampled tokens")
    assert entry["rows"] == report["rows"]["train"] and 55 < entry["bytes"] / (89 * entry["rows"]) <= 64


@pytest.mark.parametrize(
    ("loss", "room", "kept", "said"),
    [
        ("forward-kl", 10**9, "exact", None),
        ("forward-kl", 22_000, "sampled", "so sampled targets are cached"),
        ("reverse-kl", 22_000, "exact", "so the teacher runs at every step"),
        ("forward-kl", 0, "exact", "so the teacher runs at every step"),
    ],
)
def test_free_space_decides_the_cache_and_never_the_objective(
    chat_teacher, monkeypatch, tmp_path, loss, room, kept, said
):
    monkeypatch.setattr(LanguageTeacher, "room", lambda self: room)
    result = tutee.distill(chat_teacher, **GIVEN | {"loss": loss, "steps": 14})
    assert (result.recipe["teacher_cache"], result.recipe["loss"]) == (kept, loss)
    assert [note.split("MB, ")[1] for note in result.report["notes"] if "cache" in note] == [f"{said}."] * bool(said)
    assert room or not list(tmp_path.glob("cache/**/*.arrow"))


def test_a_disk_that_fills_meanwhile_leaves_the_teacher_live(chat_teacher, monkeypatch):
    free = iter([10**12])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(next(free, 0)))
    monkeypatch.setattr("tutee.workflows.language.planning.LanguagePlan._states_fit", lambda *_: False)
    assert tutee.distill(chat_teacher, **GIVEN).report["training"]["student"]["steps"] == 3
    assert not tutee.list_cache()


def test_the_teachers_body_is_out_of_memory_while_the_student_trains(chat_teacher, monkeypatch):
    bodies, alive = [], []
    release, step = LanguageTeacher.release, fit._Run.train_step
    monkeypatch.setattr(
        LanguageTeacher, "release", lambda self: (bodies.append(weakref.ref(self.model.model)), release(self))
    )
    monkeypatch.setattr(fit._Run, "train_step", lambda *given: (step(*given), gc.collect(), alive.append(bodies[0]())))
    monkeypatch.setattr(LanguageTeacher, "model", property(lambda self, get=LanguageTeacher.model.fget: (
        alive.append("reloaded") if bodies and len(alive) < 3 else None, get(self))[1]))  # fmt: skip
    tutee.distill(chat_teacher, **GIVEN)
    assert alive == [None] * 3


@pytest.mark.parametrize(
    "extra",
    [
        {"student": "tiny", "student_layers": None},
        {"lora": 2},
        {"on_policy": 1.0},
        {"sequence_level": True, "sampling_temperature": 1},
    ],
)
def test_an_interrupted_run_ends_at_the_same_weights(chat_teacher, monkeypatch, extra):
    given = GIVEN | extra | {"steps": 7, "checkpoint_seconds": 0}
    whole, step = tutee.distill(chat_teacher, **given), fit._Run.train_step

    def fail_at_the_fourth(self):
        if self.history.step == 3:
            raise KeyboardInterrupt
        step(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fit._Run, "train_step", fail_at_the_fourth)
        tutee.distill(chat_teacher, out="out", **given)
    with pytest.raises(TuteeError, match="unfinished run with other data"):
        tutee.distill(chat_teacher, out="out", **given | {"data": ROWS[1:]})
    steps = []
    monkeypatch.setattr(fit._Run, "train_step", lambda *given: steps.append(step(*given)))
    assert torch.equal(weights(tutee.distill(chat_teacher, out="out", **given)), weights(whole)) and len(steps) == 4


def test_the_shell_trains_predicts_evaluates_and_repeats_its_run(t5_teacher, tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    (tmp_path / "new.csv").write_text('prompt,id\nhot,1\n"",2\nwet,3\n')
    options = ["--data", "rows.jsonl", "--steps", "40", "--instruction", "tell me ", "--lora", "--metric", "bleu"]
    for arguments in (
        ["train", "--teacher", t5_teacher, "--student-layers", "2", "--out", "a", *options],
        ["train", "a/run.yaml", "--out", "b"],
        ["evaluate", "a", "--data", "rows.jsonl", "--teacher", t5_teacher, "--metric", "exact-match"],
        ["predict", "a", "--data", "new.csv"],
    ):
        with pytest.raises(SystemExit, match="0"):
            cli.main(arguments)
    printed = capsys.readouterr().out
    assert "BLEU" in printed and "exact match" in printed
    assert [json.loads(line)["completion"] for line in printed.splitlines()[-3:]] == ["it is cold", "", "it is dry"]
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    recipe = yaml.safe_load((tmp_path / "a/run.yaml").read_text())
    assert recipe["lora"] == 16 and len(recipe["kept_layers"]) == 2 and "mixtures" not in recipe


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_changes_only_linear_layers_and_can_be_saved_alone(chat_teacher, tmp_path, family):
    start = model_and_tokenizer(family)
    given = GIVEN | {"student_layers": None, "lora": 2, "validation_share": 0}
    merged = tutee.distill(chat_teacher, saved(tmp_path / "start", start), **given).student
    changed = [name for name, value in merged.state_dict().items() if not value.equal(start[0].state_dict()[name])]
    assert len(changed) == {"llama": 14, "gpt2": 8}[family] and type(merged) is type(start[0])
    alone = tutee.distill(chat_teacher, tmp_path / "start", merge_lora=False, out="out", **given)
    assert (tmp_path / "out/adapter_model.safetensors").exists() and not (tmp_path / "out/model.safetensors").exists()
    torch.testing.assert_close(tutee.load("out").state_dict(), merged.state_dict())
    assert tutee.predict(alone, HELD) == tutee.predict("out", HELD)


def test_activations_are_recomputed_where_memory_is_short(chat_teacher, monkeypatch, capsys):
    plain = tutee.distill(chat_teacher, **GIVEN)
    monkeypatch.setattr("tutee.workflows.language.student.free_memory", lambda _: 1000)
    assert torch.equal(weights(tutee.distill(chat_teacher, **GIVEN | {"quiet": False})), weights(plain))
    assert "Memory is short" in capsys.readouterr().err


def test_a_bf16_checkpoint_trains_in_fp32(chat_teacher, tmp_path):
    model, words = model_and_tokenizer("llama")
    student = saved(tmp_path / "low", (model.bfloat16(), words))
    result = tutee.distill(
        chat_teacher, student, precision="bf16", teacher_precision="bf16", out="out", **GIVEN | {"student_layers": None}
    )
    assert weights(result).dtype == tutee.load("out").dtype == torch.float32


def test_a_fresh_student_pre_trains_on_raw_text(chat_teacher):
    given = GIVEN | {"data": prose(300), "eval_data": prose(30, seed=5), "student_layers": None, "steps": 8}
    result = tutee.distill(chat_teacher, "tiny", max_length=32, **given)
    assert result.student.config.hidden_size == 256 and result.report["models"]["student"]["score"] < 100
    assert "pre-training on raw text" in result.report["method"]


def test_the_tinyllama_shape_has_its_published_size():
    from tutee.models.loading import config_file

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(config_file("tinyllama"))
        )
    assert model.num_parameters() == 1_100_048_384


def test_a_teacher_that_knows_less_than_the_student_is_not_used(chat_teacher):
    given = {"teacher": model_and_tokenizer("llama"), "data": [*ROWS, {"prompt": "now up"}]}
    report = tutee.distill(student=chat_teacher, out="out", **given, **QUICK).report
    assert (report["teacher_weight"], report["delivered"]) == (0, "control") and "not used" in str(report)
    assert tutee.train("out/run.yaml", out="again", **given).report["method"] == report["method"]
    prompts = {"data": [{"prompt": row["prompt"]} for row in ROWS], "validation_data": HELD}
    assert "sequence-level" in tutee.distill(student=chat_teacher, **given | prompts, **QUICK).report["method"]


def test_raw_text_keeps_its_files_apart_and_loses_its_repeats(chat_teacher):
    given = GIVEN | {"data": prose(900), "eval_data": ["up up up"], "validation_data": ["wet wet"], "max_length": 8}
    rows = tutee.distill(chat_teacher, allow_duplicates=True, **given).report["rows"]
    assert (rows["eval"], rows["validation"], rows["overlapping"]) == (1, 1, 0) and rows["train"] > 400
    documents = [" ".join(prose(9, seed)) for seed in range(10)]
    report = tutee.distill(chat_teacher, **GIVEN | {"data": documents * 2, "eval_data": None}).report
    assert "Left out 10 repeated documents" in report["notes"][0] and report["rows"]["skipped"] == 0
    with pytest.raises(TuteeError, match="the evaluation rows are raw text"):
        tutee.evaluate(chat_teacher, documents, metric="rouge-l")


def test_a_template_that_can_think_is_saved_as_it_was_trained():
    words = tokenizer(template=CHAT + "{% if enable_thinking is defined and not enable_thinking %}.{% endif %}")
    result = tutee.distill(model_and_tokenizer("llama", words=words), **GIVEN)
    assert result.tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False).endswith(".")


def test_the_verdict_says_when_answers_do_not_end(chat_teacher):
    report = tutee.evaluate(model_and_tokenizer("llama"), HELD, chat_teacher, max_new_tokens=12)
    assert "12 of its 12 answers did not end within 12 tokens, against 0 of the teacher's." in report["verdict"]


def test_speedup_and_parameters_size_the_student(monkeypatch):
    monkeypatch.setattr(student, "_plain_call", lambda scene, model, rows: 2.0 + model.config.num_hidden_layers)
    monkeypatch.setattr(student, "median_ms", lambda times, **_: times)
    teacher, given = model_and_tokenizer("llama", layers=8), GIVEN | {"student_layers": None, "steps": 1}
    assert len(tutee.distill(teacher, **given).recipe["kept_layers"]) == 3
    assert 30_000 < tutee.distill(teacher, student_parameters=40_000, **given).student.num_parameters() <= 40_000
    with pytest.raises(TuteeError, match=r"3\.3 times faster, not 5"):
        tutee.distill(teacher, speedup=5, **given)


def test_prompts_that_are_evaluated_are_not_trained_on(chat_teacher):
    again = [{"prompt": row["prompt"].upper(), "completion": "other"} for row in ROWS[:10]]
    assert tutee.distill(chat_teacher, **GIVEN | {"eval_data": again}).report["rows"]["overlapping"] == 10


def test_users_text_stays_text_on_the_page(chat_teacher):
    rows = [{"prompt": "<script>alert(1)</script>", "completion": "<img src=x>"}]
    tutee.distill(chat_teacher, out="out", **GIVEN | {"eval_data": rows})
    page = open("out/report.html").read()  # noqa: PTH123, SIM115
    assert "&lt;script&gt;" in page and "<script" not in page and "<img" not in page


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": "dkd"}, "no loss dkd for language models"),
        ({"metric": "accuracy"}, "does not score this language model"),
        ({"mixtures": 5}, "--mixtures does nothing here: it needs a classifier"),
        ({"teacher_cache": "sampled", "loss": "jsd"}, "only for forward-kl"),
        ({"student_layers": 3}, "The teacher has 3 layers"),
        ({"student_layers": None, "kept_layers": [2, 0]}, "must rise"),
        ({"rollout_steps": 2}, "it needs --on-policy"),
        ({"beams": 2}, "--beams does nothing here"),
        ({"lora": 2, "merge_lora": False}, "need a stored model"),
        ({"data": [{"text": "hot", "label": "a"}]}, "not a trained classifier"),
        ({"data": [{"prompt": "", "completion": "a"}]}, "--data has no row with a text"),
        ({"student": model_and_tokenizer("bert"), "student_layers": None}, "cannot teach a masked-lm student"),
        ({"learning_rate": 1e30, "clip": 0, "optimizer": "sgd"}, "Training diverged"),
    ],
)
def test_mistakes_are_named(chat_teacher, changes, message):
    with pytest.raises(TuteeError, match=message):
        tutee.distill(chat_teacher, **GIVEN | changes)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bert"])
def test_a_narrow_student_learns_from_the_teachers_layers(family):
    kind, (teacher, words) = FAMILIES[family][0], model_and_tokenizer(family, layers=2)
    given = GIVEN | {"student_width": teacher.config.hidden_size // 2, "student_units": 16}
    if kind == "masked-lm":
        given |= {"data": prose(200), "eval_data": prose(30, seed=5), "generations": None, "max_new_tokens": None}
    plain = tutee.distill((teacher, words), **given)
    result = tutee.distill((teacher, words), features="hidden,attention,relations", out="out", **given)
    loaded = getattr(transformers, AUTO_CLASSES[kind]).from_pretrained("out")
    torch.testing.assert_close(loaded.state_dict(), result.student.state_dict())
    assert 2 * loaded.config.hidden_size == teacher.config.hidden_size
    assert weights(plain).shape == weights(result).shape and not torch.allclose(weights(plain), weights(result))


@pytest.mark.parametrize("family", ["llama", "t5", "bert"])
def test_a_budget_of_time_is_met_in_plain_transformers(family, monkeypatch):
    def layers_run(calls, **_):
        seen = []
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append(1)):
            totals = [(call(), len(seen))[1] for call in calls]
        return totals[0], totals[1] - totals[0]

    monkeypatch.setattr(student, "median_ms", layers_run)
    given = GIVEN | {"student_layers": None, "speedup": 1.5}
    if FAMILIES[family][0] == "masked-lm":
        given |= {"data": prose(200), "eval_data": prose(30, seed=5), "generations": None, "max_new_tokens": None}
    assert len(tutee.distill(model_and_tokenizer(family, layers=4), **given).recipe["kept_layers"]) == 2
