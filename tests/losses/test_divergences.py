"""Each loss against its formula in NumPy, in float64."""

import numpy as np
import pytest
import torch
from scipy import special, stats

from tutee import losses
from tutee.losses.soft_targets import DIVERGENCES
from tutee.options import LOSSES

T = 3.0
S, Z = np.random.default_rng(0).normal(0, 3, (2, 6, 5))
LABELS = np.array([0, 4, -1, 2, -1, 1])


def soft(logits):
    return special.softmax(logits / T, -1)


def kl(p, q):
    return special.rel_entr(p, q).sum(-1)


def dkd(s, z):
    values = []
    for p, q, label in zip(soft(z), soft(s), LABELS, strict=True):
        y = label if label >= 0 else p.argmax()
        rest = kl(np.delete(p, y) / (1 - p[y]), np.delete(q, y) / (1 - q[y]))
        values.append(kl([p[y], 1 - p[y]], [q[y], 1 - q[y]]) + 8 * rest)
    return np.array(values)


def dist(s, z):
    return 2 - stats.pearsonr(soft(s), soft(z), axis=1)[0] - stats.pearsonr(soft(s), soft(z), axis=0)[0].mean()


FORMULAS = {
    "forward-kl": lambda s, z: T**2 * kl(soft(z), soft(s)),
    "reverse-kl": lambda s, z: T**2 * kl(soft(s), soft(z)),
    "jsd": lambda s, z: T**2 * sum(kl(p, (soft(s) + soft(z)) / 2) for p in (soft(s), soft(z))) / 2,
    "skew-kl": lambda s, z: T**2 * kl(soft(z), 0.1 * soft(z) + 0.9 * soft(s)),
    "logit-mse": lambda s, z: np.var(s - z, axis=1) / 2,
    "dkd": lambda s, z: T**2 * dkd(s, z),
    "dist": lambda s, z: T**2 * dist(s, z),
    "standardised-kl": lambda s, z: T**2 * kl(soft(stats.zscore(z, 1)), soft(stats.zscore(s, 1))),
}


def term(student, name, teacher=Z):
    return losses.soft_term(student, torch.as_tensor(teacher), T, name, torch.tensor(LABELS))


def test_the_options_name_every_loss():
    assert set(LOSSES) == set(DIVERGENCES) == set(FORMULAS)


@pytest.mark.parametrize("name", LOSSES)
def test_value_and_gradient_follow_the_formula(name):
    student = torch.tensor(S, requires_grad=True)
    values = term(student, name)
    np.testing.assert_allclose(values.detach(), FORMULAS[name](S, Z), rtol=1e-9)
    values.sum().backward()
    nudges = 1e-6 * np.eye(S.size).reshape(-1, *S.shape)
    slopes = [(FORMULAS[name](S + nudge, Z) - FORMULAS[name](S - nudge, Z)).sum() / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(student.grad.flatten(), slopes, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_a_perfect_student_has_no_loss(name):
    assert term(torch.tensor(Z), name).abs().max() < 1e-9


@pytest.mark.parametrize("name", LOSSES)
def test_extreme_half_precision_logits_stay_finite(name):
    student = torch.tensor(300 * S, dtype=torch.bfloat16, requires_grad=True)
    values = term(student, name, torch.tensor(300 * Z, dtype=torch.bfloat16))
    values.sum().backward()
    assert values.dtype == torch.float32
    assert values.isfinite().all()
    assert student.grad.isfinite().all()


def test_a_masked_class_costs_nothing():
    teacher = torch.tensor([[1.0, 2.0, -torch.inf]])
    assert losses.forward_kl(teacher.clone(), teacher).item() == 0
    assert losses.forward_kl(torch.zeros(1, 3), teacher).isfinite()


def test_soft_targets_tend_to_logit_regression():
    student, teacher = torch.tensor(S), torch.tensor(Z)
    limit = losses.logit_mse(student, teacher)
    gaps = [(losses.soft_term(student, teacher, t) / limit - 1).abs().max() for t in (1, 10, 100, 1000)]
    assert gaps == sorted(gaps, reverse=True)
    assert gaps[-1] < 0.01


def test_dkd_with_two_classes_is_forward_kl():
    student, teacher = torch.tensor(S[:, :2]), torch.tensor(Z[:, :2])
    torch.testing.assert_close(losses.dkd(student, teacher, T), losses.forward_kl(student, teacher, T))


def test_dist_of_one_row_has_only_its_row_term():
    value = losses.dist(torch.tensor(S[:1]), torch.tensor(Z[:1]), T)
    assert value.item() == pytest.approx(1 - stats.pearsonr(soft(S[0]), soft(Z[0]))[0])


def test_jsd_refuses_a_beta_at_which_it_vanishes():
    with pytest.raises(ValueError, match="between 0 and 1"):
        losses.jsd(torch.tensor(S), torch.tensor(Z), beta=0)
