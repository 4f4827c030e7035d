import pytest
import torch
from torch.nn import functional

from tutee import losses

STUDENT, TEACHER = 3 * torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, -1, 3, -1, -100, 1])
SOFT = 16 * functional.kl_div((STUDENT / 4).log_softmax(1), (TEACHER / 4).softmax(1), reduction="batchmean")


def test_the_hard_term_is_a_mean_over_labelled_rows_and_the_soft_over_all():
    hard = functional.cross_entropy(STUDENT[LABELS >= 0], LABELS[LABELS >= 0])
    torch.testing.assert_close(losses.SoftTargetLoss(4, 0.7)(STUDENT, TEACHER, LABELS), 0.3 * hard + 0.7 * SOFT)


def test_without_labels_it_is_the_soft_term_alone():
    torch.testing.assert_close(losses.soft_target_loss(STUDENT, TEACHER), SOFT)


def test_no_gradient_reaches_the_teacher():
    student, teacher = STUDENT.clone().requires_grad_(), TEACHER.clone().requires_grad_()
    losses.soft_target_loss(student, teacher, LABELS).backward()
    assert teacher.grad is None


def test_multi_label_is_binary_cross_entropy():
    labels = (TEACHER > 0).long()
    value = losses.soft_target_loss(*map(losses.yes_no_logits, (STUDENT, TEACHER)), labels, teacher_weight=0)
    torch.testing.assert_close(value, functional.binary_cross_entropy_with_logits(STUDENT, labels.float()))


def test_a_callable_gets_what_it_names_and_is_not_scaled():
    with_temperature = losses.soft_term(STUDENT, TEACHER, 4, lambda s, t, temperature: (s - t).sum(1) / temperature)
    torch.testing.assert_close(with_temperature, (STUDENT - TEACHER).sum(1) / 4)
    as_mean = losses.soft_target_loss(STUDENT, TEACHER, loss=torch.nn.MSELoss())
    torch.testing.assert_close(as_mean, functional.mse_loss(STUDENT, TEACHER))


def test_the_balance_follows_the_gradients_closed_form():
    def pull(t):
        return t * ((STUDENT / t).softmax(1) - (TEACHER / t).softmax(1)).norm().item()

    balance = losses.gradient_balance(STUDENT, TEACHER, temperatures=(1, 4, 200, 400))
    assert balance.overcompensation[1] == pytest.approx(pull(4) / pull(1), rel=1e-4)
    assert balance.exponents[0] < 1.7
    assert balance.exponents[-1] == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize("temperature", [1, 4, 16])
def test_a_balanced_weight_gives_the_wanted_pull(temperature):
    labels = TEACHER.argmax(1)
    weight = losses.balanced_weight(3, losses.pull_ratio(STUDENT, TEACHER, labels, temperature=temperature))
    student = STUDENT.clone().requires_grad_()
    (soft,) = torch.autograd.grad(weight * losses.soft_term(student, TEACHER, temperature).sum(), student)
    (hard,) = torch.autograd.grad((1 - weight) * losses.hard_term(student, labels).sum(), student)
    assert (soft.norm() / hard.norm()).item() == pytest.approx(3, rel=1e-4)
