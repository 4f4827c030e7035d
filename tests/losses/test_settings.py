"""Each loss away from its defaults and at its edges, against its formula in float64."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.nn import functional

from tutee import losses
from tutee.losses import Head, fused, fused_loss

S, Z = np.random.default_rng(1).normal(0, 2, (2, 6, 5))
STUDENT, TEACHER, LABELS = torch.tensor(S), torch.tensor(Z), torch.tensor([0, 4, -1, 2, -1, 1])
Q, P = special.softmax(S / 2, -1), special.softmax(Z / 2, -1)


def kl(p, q):
    return special.rel_entr(p, q).sum(-1)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_beta_and_skew_are_the_teachers_share_of_the_mixture():
    mixture = 0.3 * P + 0.7 * Q
    close(losses.jsd(STUDENT, TEACHER, 2, beta=0.3), 0.3 * kl(P, mixture) + 0.7 * kl(Q, mixture))
    close(losses.skew_kl(STUDENT, TEACHER, 2, skew=0.3), kl(P, mixture))


def test_standardised_logits_are_compared_at_a_temperature_of_2():
    p, q = (special.softmax(stats.zscore(own, 1) / 2, 1) for own in (Z, S))
    close(losses.standardised_kl(STUDENT, TEACHER), kl(p, q))


def test_dkd_is_forward_kl_where_its_second_weight_is_the_teachers_doubt():
    doubt = torch.tensor(1 - P.max(1))
    close(losses.dkd(STUDENT, TEACHER, 2, target_weight=3, others_weight=3 * doubt), 3 * kl(P, Q))


def test_drawn_tokens_give_the_mean_cross_entropy_and_have_the_teachers_share():
    drawn = torch.tensor([[0, 0, 3]]).expand(6, -1)
    soft = -(2 * np.log(Q[:, 0]) + np.log(Q[:, 3])) / 3
    close(losses.sampled_cross_entropy(STUDENT, drawn, 2), soft)
    found = fused_loss(STUDENT, Head(None), labels=LABELS, teacher_samples=drawn, temperature=2, teacher_weight=0.3)
    close(found, 0.7 * functional.cross_entropy(STUDENT, LABELS, ignore_index=-1) + 0.3 * 4 * soft[LABELS >= 0].mean())


def test_the_last_bucket_holds_all_other_tokens_and_is_never_empty():
    log_p, ids = torch.tensor(P).log().topk(2)
    for found, whole in zip(losses.top_k_buckets(STUDENT / 2, ids, log_p), (Q, P), strict=True):
        kept = np.take_along_axis(whole, ids.numpy(), 1)
        close(found.softmax(-1), np.c_[kept, 1 - kept.sum(1)])
    assert losses.top_k_buckets(STUDENT, ids, torch.full((6, 2), 0.5001).log())[1].isfinite().all()


def test_the_module_passes_on_its_settings_and_the_labels():
    hard = functional.cross_entropy(STUDENT, LABELS, ignore_index=-1)
    soft = 4 * losses.dkd(STUDENT, TEACHER, 2, LABELS).mean()
    close(losses.SoftTargetLoss(2, 0.2, "dkd")(STUDENT, TEACHER, LABELS), 0.8 * hard + 0.2 * soft)


def test_a_batch_without_labels_has_no_hard_term():
    found = losses.soft_target_loss(STUDENT, TEACHER, torch.full([6], -1), temperature=2, teacher_weight=0.2)
    close(found, 0.2 * 4 * kl(P, Q).mean())


def test_a_multi_label_row_is_labelled_only_with_all_its_flags():
    assert losses.is_labelled(torch.tensor([[0, 1], [0, -1], [-1, -1]])).tolist() == [True, False, False]


def test_the_hard_term_of_half_precision_logits_is_computed_in_float32():
    logits, labels = STUDENT.bfloat16(), LABELS.clamp_min(0)
    expected = functional.cross_entropy(logits.float(), labels, reduction="none")
    torch.testing.assert_close(losses.hard_term(logits, labels), expected)


@pytest.mark.parametrize("labels", [LABELS, None, torch.full([6], -1)], ids=["some", "none", "all missing"])
def test_a_pull_is_the_root_mean_square_of_the_rows_gradients(labels):
    def size(gradients):
        return np.sqrt(np.square(gradients).sum(1).mean())

    classes = LABELS.numpy() if labels is LABELS else Z.argmax(1)
    hard = size((special.softmax(S, 1) - np.eye(5)[classes])[classes >= 0])
    soft = np.array([size(t * (special.softmax(S / t, 1) - special.softmax(Z / t, 1))) for t in (2, 6)])
    balance = losses.gradient_balance(STUDENT, TEACHER, labels, temperatures=(2, 6))
    close(balance.pull_ratios, soft / hard)
    close(balance.exponents, math.log((soft[0] / 4) / (soft[1] / 36), 3))
    by_logits = size((S - Z - (S - Z).mean(1, keepdims=True)) / 5)
    close(losses.pull_ratio(STUDENT, TEACHER, labels, loss="logit-mse"), by_logits / hard)


def test_no_pull_is_the_weight_0_and_an_infinite_one_the_weight_1():
    assert [losses.balanced_weight(pull, 0.0) for pull in (0, math.inf)] == [0, 1]


@pytest.mark.parametrize(
    "loss",
    [
        losses.hint_loss,
        losses.cosine_loss,
        losses.attention_transfer,
        losses.attention_kl,
        losses.byol_loss,
        pytest.param(lambda own, theirs: losses.relation_loss(own[0], theirs[0], 2), id="relation_loss"),
        pytest.param(lambda own, theirs: losses.dino_loss(own, theirs, torch.zeros(4)), id="dino_loss"),
    ],
)
def test_no_gradient_reaches_the_teachers_layers(loss):
    student, teacher = (torch.randn(2, 3, 4, 4, requires_grad=True) for _ in range(2))
    loss(student, teacher).sum().backward()
    assert student.grad.any() and teacher.grad is None


def test_a_row_of_padding_alone_costs_nothing():
    mask = torch.tensor([[1, 0], [0, 0]])
    assert losses.hint_loss(torch.full((2, 2, 3), 2.0), torch.zeros(2, 2, 3), mask).tolist() == [4, 0]


def test_a_flows_loss_is_the_squared_error_of_its_velocity():
    x, noise, output = torch.randn(3, 2, 5, dtype=torch.float64)
    sigma = torch.tensor([[0.25], [0.75]], dtype=torch.float64)
    found = losses.progressive_loss(output, x, x.lerp(noise, sigma), losses.Level(1 - sigma, sigma), "flow")
    close(found, (output - (noise - x)).square().mean(1))


def test_spans_take_the_temperature_and_the_loss_and_only_shared_ones_count():
    own, theirs = torch.tensor([[0.2, 0.7, 0.4], [0.6, 0.5, 0.9]], dtype=torch.float64).log()
    found = losses.span_divergence(own, theirs, torch.tensor([0, 1, -1]), torch.tensor([0, 2, 2]), 2, "reverse-kl")
    q, p = (special.softmax(np.log([chance, 1 - chance]) / 2) for chance in (0.2, 0.6))
    assert found.tolist() == pytest.approx([4 * kl(q, p)])


def test_a_span_that_a_model_is_sure_of_has_a_finite_loss():
    span = torch.tensor([0])
    found = losses.span_divergence(torch.tensor([0.5]).log(), torch.tensor([0.0]), span, span)
    assert found.item() == pytest.approx(math.log(2), abs=1e-4)


def test_a_head_reorders_its_columns_and_gives_no_chance_to_a_token_that_it_lacks():
    logits = Head(None, columns=torch.tensor([2, -1, 0]))(torch.tensor([1.0, 9.0, 3.0]).log())
    assert logits.softmax(-1).tolist() == pytest.approx([0.75, 0, 0.25])


@pytest.mark.parametrize("gradient", [True, False])
def test_one_term_alone_counts_in_full_whether_a_gradient_is_wanted_or_not(gradient):
    with torch.set_grad_enabled(gradient):
        soft = fused_loss(STUDENT, Head(None), TEACHER, Head(None), temperature=2, teacher_weight=0.3)
        hard = fused_loss(STUDENT, Head(None), labels=LABELS, teacher_weight=0.3, reduction="sum")
    close(soft, 4 * kl(P, Q).mean())
    close(hard, functional.cross_entropy(STUDENT, LABELS, ignore_index=-1, reduction="sum"))


def test_the_rows_that_fill_up_a_chunk_add_nothing_to_the_gradient_of_the_bias():
    rows, weight, bias = 2 * fused.ROW_STEP + 1, torch.randn(7, 3), torch.randn(7, requires_grad=True)
    states, labels = torch.randn(rows, 3), torch.arange(rows) % 7
    found = fused_loss(states, Head(weight, bias), labels=labels)
    expected = functional.cross_entropy(states @ weight.T + bias, labels)
    torch.testing.assert_close(*(torch.autograd.grad(own, bias) for own in (found, expected)))
