import numpy as np
import pytest
import torch
from scipy import special

from tutee import losses

MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def kl(student, teacher):
    return special.rel_entr(special.softmax(teacher, -1), special.softmax(student, -1)).sum(-1).mean()


def relations(x):
    return np.stack([part @ part.T / np.sqrt(part.shape[1]) for part in np.split(x, 2, 1)])


FORMULAS = {
    "hint": (losses.hint_loss, 6, lambda x, y: np.square(x - y).mean()),
    "cosine": (
        losses.cosine_loss,
        6,
        lambda x, y: np.mean(1 - (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)),
    ),
    "relations": (
        lambda x, y, mask: losses.relation_loss(x, y, 2, mask),
        10,
        lambda x, y: kl(relations(x), relations(y)),
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_loss_on_tokens_is_its_formula_on_the_real_ones(name):
    loss, width, formula = FORMULAS[name]
    student, teacher = random(2, 5, 6).requires_grad_(), random(2, 5, width)
    expected = [
        formula(student[row, :size].detach().numpy(), teacher[row, :size].numpy()) for row, size in enumerate((5, 3))
    ]
    assert np.allclose(loss(student, teacher, MASK).detach(), expected)
    assert torch.autograd.gradcheck(lambda x: loss(x, teacher, MASK), student)


def test_attention_scores_are_compared_head_by_head_or_averaged():
    student, teacher = random(2, 2, 5, 5), random(2, 2, 5, 5)
    assert losses.attention_kl(student, teacher, MASK)[1] == pytest.approx(
        kl(*(x[1, :, :3, :3].numpy() for x in (student, teacher)))
    )
    mean = np.log(teacher[0].softmax(-1).mean(0).numpy())
    assert losses.attention_kl(student[:, :1], teacher)[0] == pytest.approx(kl(student[0, 0].numpy(), mean))


def test_attention_transfer_pools_the_larger_map_first():
    student, teacher = random(2, 3, 2, 2).requires_grad_(), random(2, 7, 4, 4)
    maps = [student.detach().numpy(), teacher.numpy().reshape(2, 7, 2, 2, 2, 2).mean((3, 5))]
    own, theirs = (np.square(x).mean(1).reshape(2, -1) for x in maps)
    own, theirs = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (own, theirs))
    assert np.allclose(losses.attention_transfer(student, teacher).detach(), np.square(own - theirs).mean(1))
    assert torch.autograd.gradcheck(lambda x: losses.attention_transfer(x, teacher), student)
