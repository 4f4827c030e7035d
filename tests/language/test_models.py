import copy

import numpy as np
import pytest
import torch
from language_helpers import FAMILIES, FAST, model_and_tokenizer, own_logits, random_examples, wrapped
from torch.nn import functional

from tutee.losses import fused_loss
from tutee.models.attention import Layout
from tutee.models.hardware import Arithmetic, cast_on_use
from tutee.models.language import LanguageModel
from tutee.students import cut
from tutee.students.importance import dropping_order, evenly

CPU = torch.device("cpu")


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_those_of_each_rows_own_logits(family, recompute):
    student, teacher = wrapped(family), wrapped(family, seed=1)
    assert student.fused and student.packs == (family in FAST)
    student.recompute, examples = recompute, random_examples(student.kind)
    labels = torch.tensor(np.concatenate([example.labels for example in examples])).long()
    with torch.no_grad():
        states, theirs = teacher(examples).states, own_logits(teacher, examples)
    found = fused_loss(student(examples).states, student.head, states, teacher.head, labels)
    logits = own_logits(student, examples)
    soft = functional.kl_div(logits.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")
    expected = (soft + functional.cross_entropy(logits, labels)) / 2
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(found, student), gradients(expected, student), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("family", FAST)
def test_no_gradient_leads_from_one_row_to_another(family):
    model = wrapped(family)
    first, second = random_examples(model.kind, (9, 12))
    second = second._replace(ids=np.r_[second.ids[:2], [310] * 10], source=np.full_like(second.source, 310))
    model(examples := [first, second]).states[: len(first.places)].square().sum().backward()
    rows = model.model.get_input_embeddings().weight.grad
    assert rows[first.ids[2]].any() and not rows[310].any()
    layout = Layout.of(examples, model.kind != "masked-lm", CPU)
    assert len(layout.line.ids) == 21 - 2 * (model.kind == "causal-lm"), "no padding, and a shared start once"


@pytest.mark.parametrize("family", ["gpt2", "bart", "bert"])
def test_filling_up_a_long_line_changes_no_gradient(family):
    model = wrapped(family)
    examples = random_examples(model.kind, [41] * 15)
    assert len(Layout.of(examples, family != "bert", CPU).line.ids) in (608, 640)
    found, expected = (
        logits.square().mean() for logits in (model.head(model(examples).states), own_logits(model, examples))
    )
    torch.testing.assert_close(gradients(found, model), gradients(expected, model), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_the_fused_attention_kernel_agrees_too(family, monkeypatch):
    monkeypatch.setattr("tutee.models.attention.LONGEST_AS_PRODUCTS", 0)
    model = wrapped(family, **({"attn_logit_softcapping": None} if family == "gemma2" else {}))
    examples = random_examples(model.kind)
    assert model.packs
    torch.testing.assert_close(model.head(model(examples).states), own_logits(model, examples), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bert"])
@pytest.mark.parametrize("recompute", [False, True])
def test_bf16_stays_close_and_keeps_gradients_in_fp32(family, recompute):
    model = wrapped(family)
    model.arithmetic, model.recompute, examples = Arithmetic(CPU, "bf16"), recompute, random_examples(model.kind)
    labels = torch.tensor(np.concatenate([example.labels for example in examples])).long()
    with model.arithmetic.active():
        found = fused_loss(model(examples).states, model.head, labels=labels)
    expected = functional.cross_entropy(own_logits(model, examples), labels)
    low, exact = (torch.cat([g.flatten() for g in gradients(loss, model)]) for loss in (found, expected))
    assert low.dtype == torch.float32 and torch.cosine_similarity(low, exact, 0) > 0.995


def test_a_head_that_does_more_than_its_config_says_takes_the_plain_path():
    model, words = model_and_tokenizer("llama")

    def cap(module, inputs, output):
        output.logits = 50 * (output.logits / 50).tanh()

    model.register_forward_hook(cap)
    odd = LanguageModel(model, words, "odd", "causal-lm", CPU)
    examples = random_examples(odd.kind)
    assert not odd.fused and "odd takes the plain path: its output layer" in odd.slow_paths()[0]
    torch.testing.assert_close(odd.head(odd(examples).states), own_logits(odd, examples), atol=1e-5, rtol=1e-4)


def test_a_layer_that_mixes_tokens_outside_attention_is_not_packed():
    model, words = model_and_tokenizer("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + 0.05 * out.cumsum(1))
    leaky = LanguageModel(model, words, "leaky", "causal-lm", CPU)
    assert not leaky.packs and "batches are padded" in leaky.slow_paths()[0]


def test_a_window_that_the_model_never_passes_on_is_not_packed():
    assert not wrapped("llama", sliding_window=4096).packs


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_student_reloads_as_it_is_and_leaves_the_teacher_alone(family, tmp_path):
    teacher = wrapped(family, layers=4)
    examples = random_examples(teacher.kind)
    before = own_logits(teacher, examples)
    student = teacher.with_model(cut.cut(teacher.model, cut.anatomy_of(teacher.model).whole._replace(layers=[0, 2, 3])))
    student.model.save_pretrained(tmp_path)
    loaded = teacher.with_model(type(teacher.model).from_pretrained(tmp_path))
    shown = teacher.with_model(cut.anatomy_of(teacher.model).view([0, 2, 3]))
    assert cut.anatomy_of(loaded.model).depth == 3
    for other in (loaded, shown):
        torch.testing.assert_close(own_logits(other, examples), own_logits(student, examples))
    for parameter in student.parameters():
        parameter.data.add_(1)
    assert torch.equal(own_logits(teacher, examples), before)


def test_the_layers_that_do_nothing_are_dropped():
    teacher = wrapped("llama", layers=6)
    for index in (1, 4):
        layer = teacher.model.model.layers[index]
        for last in (layer.mlp.down_proj, layer.self_attn.o_proj):
            last.weight.data *= 0.01
    examples = random_examples(teacher.kind)

    def distance(model):
        return (teacher.with_model(model)(examples).states - teacher(examples).states).norm()

    assert sorted(dropping_order(cut.anatomy_of(teacher.model), distance, 4)) == [1, 4]
    assert evenly(6, 12) == [0, 2, 4, 7, 9, 11]


def test_a_copy_packs_by_itself():
    model = wrapped("t5")
    examples = random_examples(model.kind)
    torch.testing.assert_close(copy.deepcopy(model)(examples).states, model(examples).states)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_can_be_tried_in_another_type_and_is_left_as_it_was(family):
    model = wrapped(family)
    examples = random_examples(model.kind)
    exact = model(examples).states
    with torch.no_grad(), cast_on_use(model, torch.bfloat16):
        rounded = model(examples).states
    assert 0 < (rounded - exact).norm() < 0.2 * exact.norm()
    assert torch.equal(model(examples).states, exact)
