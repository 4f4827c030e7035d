"""Learning from what the teacher or the student writes."""

import numpy as np
import pytest
import torch
from language_helpers import QUICK, model_and_tokenizer, own_logits, questions, tokenizer, wrapped

import tutee
from tutee.data.examples import Pair, continuation, tokens
from tutee.losses import span_divergence
from tutee.models import generation
from tutee.objectives.on_policy import OnPolicy, mean_of_later
from tutee.objectives.token_targets import Mix, TokenTargets
from tutee.teachers import language as teachers
from tutee.teachers.language import LanguageTeacher
from tutee.teachers.targets import LIKELIHOODS, Form

HELD = questions(12, seed=5)
PROMPTS = [{"prompt": row["prompt"]} for row in questions(200)]
GIVEN = {"data": PROMPTS, "eval_data": HELD, "student_layers": 1, **QUICK, "max_new_tokens": 12}
LEARN = {"steps": 70, "batch_size": 16, "metric": "exact-match", "generations": None}


def score(result):
    return result.report["models"]["student"]["score"]


@pytest.mark.parametrize("teacher", ["chat_teacher", "t5_teacher"])
@pytest.mark.parametrize("how", [{}, {"beams": 2}, {"sampling_temperature": 0.5}])
def test_prompts_alone_are_enough(teacher, how, request):
    result = tutee.distill(request.getfixturevalue(teacher), **GIVEN | LEARN | how)
    assert score(result) >= 0.9 and "The method was sequence-level distillation" in str(result.report)
    assert result.report["models"]["control"] is None


@pytest.mark.parametrize("teacher", ["chat_teacher", "t5_teacher"])
def test_word_level_targets_come_from_the_pass_that_wrote_the_answers(teacher, request, monkeypatch):
    asked, compute = [], LanguageTeacher._compute
    monkeypatch.setattr(
        LanguageTeacher, "_compute", lambda self, rows, form: asked.extend(rows) or compute(self, rows, form)
    )
    tutee.distill(request.getfixturevalue(teacher), **GIVEN | {"eval_data": [{"prompt": "x", "completion": "y"}]})
    assert len(asked) == 1, "only the evaluation row"


def test_answers_survive_an_interruption(chat_teacher, monkeypatch):
    def five_then_stop(*given, **settings):
        yield next(generation.generate_batches(*given, **settings))[:5]
        raise KeyboardInterrupt

    whole = tutee.distill(chat_teacher, cache_dir="other", **GIVEN).report["teacher_rows_computed"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(teachers, "generate_batches", five_then_stop)
        tutee.distill(chat_teacher, **GIVEN)
    assert tutee.distill(chat_teacher, **GIVEN).report["teacher_rows_computed"] == whole - 5


@pytest.mark.parametrize("words", [None, tokenizer(spaces=True)])
def test_an_answer_that_was_cut_off_does_not_teach_to_stop(chat_teacher, monkeypatch, words):
    seen, step_of = [], TokenTargets.step_of
    monkeypatch.setattr(
        TokenTargets, "step_of", lambda self, pairs, mix: seen.extend(pairs) or step_of(self, pairs, mix)
    )
    student = model_and_tokenizer("llama", words=words)
    report = tutee.distill(chat_teacher, student, **GIVEN | {"max_new_tokens": 2, "student_layers": None}).report
    assert seen and not any(np.isin(pair.student.labels, [1, 5]).any() for pair in seen)
    assert "--max-new-tokens 2 cut off" in report["notes"][-1]


def test_without_any_reference_the_report_says_that_it_compares_with_the_teacher(chat_teacher):
    report = tutee.distill(chat_teacher, out="out", **GIVEN | {"eval_data": None}).report
    assert report["reference"] == "teacher" and "does not say whether either is right" in str(report)


def test_unlabelled_prompts_join_the_datas_answers(chat_teacher):
    given = GIVEN | {"data": questions(40, seed=1), "unlabelled": ["now hot", "now wet"], "steps": 12}
    report = tutee.distill(chat_teacher, validation_share=0, **given).report
    assert "2 answers of the teacher's" in report["method"] and report["models"]["control"]


@pytest.mark.parametrize(
    "how", [{}, {"policy_gradient": True}, {"on_policy": 0.5, "loss": "jsd"}, {"rollout_steps": 1}]
)
def test_on_policy_training_lowers_its_divergence(chat_teacher, how):
    result = tutee.distill(
        chat_teacher, **GIVEN | {"on_policy": 1, "steps": 24, "batch_size": 8, "student_layers": 2} | how
    )
    first, *later = (point["loss"] for point in result.report["training"]["student"]["validations"])
    assert min(later) < 0.6 * first and result.recipe["loss"] == how.get("loss", "reverse-kl")


def test_samples_are_at_most_the_stated_steps_old_and_their_temperature_stays_out_of_the_loss(
    chat_teacher, monkeypatch
):
    waiting, mixes, prepare, step_of = [], [], OnPolicy.prepare, OnPolicy.step_of
    monkeypatch.setattr(
        OnPolicy,
        "prepare",
        lambda self, step: (prepare(self, step), waiting.append(sorted(self._ahead.keys() - {step})))[0],
    )
    monkeypatch.setattr(OnPolicy, "step_of", lambda self, pairs, mix: mixes.append(mix) or step_of(self, pairs, mix))
    given = {"on_policy": 0.5, "rollout_steps": 4, "steps": 7, "sampling_temperature": 0.3, "validation_share": 0}
    tutee.distill(chat_teacher, **GIVEN | given)
    assert waiting == [[], [3], [3], [], [], [], []]
    assert [(mix.teacher_weight, mix.temperature) for mix in mixes[:2]] == [(0.8, 1), (1, 1)]


def teacher_of(model, folder):
    teacher = LanguageTeacher(lambda: model, folder)
    teacher.settle("fp32", [], None)
    return teacher


def gradient_of(objective, pairs, mix):
    (batch,) = objective.step_of(pairs, mix).batches
    return torch.autograd.grad(objective(batch)["tokens"], list(objective.student.parameters()))


def test_the_policy_gradient_is_minillms(tmp_path):
    student, teacher, mix = wrapped("llama"), wrapped("llama", seed=1), Mix(1.0, loss="reverse-kl")
    example = continuation([tokens([7, 8, 9])], [tokens([20, 21, 22, 23])])
    own, theirs = (own_logits(model, [example]).log_softmax(-1) for model in (student, teacher))
    q, p = (side[range(4), example.labels] for side in (own, theirs.detach()))
    drawn_from, r = (0.8 * q.exp() + 0.2 * p.exp()).detach(), (p - q).detach()
    later = torch.stack([r[1:].mean(), r[2:].mean(), r[3], r[3] * 0])
    torch.testing.assert_close(mean_of_later(r), later)
    expected = (q.detach().exp() / drawn_from * ((own.exp() * (own - theirs.detach())).sum(-1) - later * q)).sum()
    objective = OnPolicy(None, student, teacher_of(teacher, tmp_path), mix, None, None)
    found = gradient_of(objective, [Pair(example, example, None, drawn_from.log().numpy())], mix)
    torch.testing.assert_close(found, torch.autograd.grad(expected, list(student.parameters())), atol=1e-5, rtol=1e-3)


def test_the_gradient_across_tokenizers_is_that_of_the_full_logits(tmp_path):
    student, teacher, mix = wrapped("llama"), wrapped("gpt2"), Mix(0.7, form=Form(LIKELIHOODS))
    own, theirs = (continuation([tokens([7, 8])], [tokens(answer)]) for answer in ([20, 21, 22], [30, 31, 32, 33]))
    spans = tokens([0, 1, 1]), tokens([0, 0, 0, 1])
    q, p = (
        own_logits(m, [e]).log_softmax(-1)[range(len(e.labels)), e.labels]
        for m, e in ((student, own), (teacher, theirs))
    )
    expected = 2 * (0.7 * span_divergence(q, p, *map(torch.tensor, spans)).sum() - 0.3 * q.sum())
    found = gradient_of(
        TokenTargets(student, teacher_of(teacher, tmp_path), mix, None, None), [Pair(own, theirs, spans)] * 2, mix
    )
    torch.testing.assert_close(found, torch.autograd.grad(expected, list(student.parameters())), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("how", [{}, {"data": questions(200), "teacher_weight": 1}, {"on_policy": 0.5}])
def test_a_student_with_another_tokenizer_learns(chat_teacher, how):
    student = model_and_tokenizer("llama", words=tokenizer(size=310, spaces=True, template=None))
    given = (
        GIVEN
        | LEARN
        | {"student_layers": None, "learning_rate": 0.01, "steps": 120, "max_new_tokens": 16, "control": False}
    )
    result = tutee.distill(chat_teacher, student, out="out", **given | how)
    scores = result.report["models"]["student"]["scores"]
    assert scores["rouge-l"] > 0.65 and scores["bits-per-byte"] < 0.5 and "kl" not in scores
    assert "perplexity" not in str(result.report) and "spans that both tokenizers share" in result.report["method"]


def test_a_chat_model_teaches_an_encoder_decoder(chat_teacher):
    given = GIVEN | LEARN | {"student_layers": None, "learning_rate": 0.01, "steps": 120}
    assert score(tutee.distill(chat_teacher, model_and_tokenizer("t5"), **given)) >= 0.9


def test_another_forced_first_token_gives_other_answers():
    model, words = model_and_tokenizer("bart")
    written = []
    for token in (50, 60):
        model.generation_config.forced_bos_token_id = token
        written.append(tutee.distill((model, words), **GIVEN).report["samples"][0]["answers"]["teacher"][0])
    assert written == [words.decode([50]), words.decode([60])]


def test_short_references_do_not_cut_the_teacher_short(chat_teacher):
    given = GIVEN | {"data": questions(30), "max_new_tokens": None, "control": False, "generations": 0}
    limits = [tutee.distill(chat_teacher, sequence_level=on, **given).recipe["max_new_tokens"] for on in (None, True)]
    assert limits == [16, 90]
