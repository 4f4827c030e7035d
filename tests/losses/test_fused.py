import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tutee import losses
from tutee.losses import Head, fused, fused_loss
from tutee.options import TOKEN_LOSSES


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(fused, "CHUNK_LOGITS", 50 * 8)
    monkeypatch.setattr(fused, "CPU_PIECE_LOGITS", 50 * 3)
    monkeypatch.setattr(fused, "ROW_STEP", 3)


def leaves():
    return [torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 11, 6), (50, 6), (50,))]


def by_the_formula(name, student, teacher):
    q, p = student.softmax(-1), teacher.softmax(-1)

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    middle = (p + q) / 2
    formulas = {"forward-kl": kl(p, q), "reverse-kl": kl(q, p), "skew-kl": kl(p, 0.1 * p + 0.9 * q)}
    return (formulas | {"jsd": (kl(p, middle) + kl(q, middle)) / 2})[name]


@pytest.mark.parametrize("loss", TOKEN_LOSSES)
@pytest.mark.parametrize("cap", [None, 3.0])
def test_loss_and_gradients_are_those_of_the_full_logits(loss, cap):
    states, weight, bias = leaves()
    theirs, their_weight = torch.randn(3, 11, 9).double(), torch.randn(50, 9).double()
    labels = torch.randint(50, (3, 11)).masked_fill(torch.rand(3, 11) < 0.3, -100)
    found = fused_loss(
        states,
        Head(weight, bias, 0.7, cap),
        theirs,
        Head(their_weight),
        labels,
        temperature=2,
        teacher_weight=0.3,
        loss=loss,
    )
    logits = (states @ weight.T + bias) * 0.7
    logits = (cap * (logits / cap).tanh() if cap else logits)[labels >= 0]
    soft = 4 * by_the_formula(loss, logits / 2, (theirs @ their_weight.T)[labels >= 0] / 2).mean()
    expected = 0.7 * functional.cross_entropy(logits, labels[labels >= 0]) + 0.3 * soft
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * own, (states, weight, bias)) for own in (found, expected)))


def test_no_tensor_of_tokens_by_vocabulary_exists():
    largest = [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            largest[0] = max(largest[0], result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    states, weight = torch.randn(200, 2, requires_grad=True), torch.randn(50, 2, requires_grad=True)
    with Watch():
        fused_loss(states, Head(weight), states.detach() + 1, Head(weight.detach())).backward()
    assert largest[0] <= 450 and weight.grad.abs().sum() > 0


def test_a_function_of_ones_own_serves_and_logits_can_be_given_whole():
    logits, theirs = torch.randn(20, 50, requires_grad=True), torch.randn(20, 50)
    found = fused_loss(logits, Head(None), theirs, Head(None), loss=lambda s, t: (s - t).abs().sum(-1), reduction="sum")
    found.backward()
    torch.testing.assert_close(logits.grad, (logits - theirs).sign().detach())


def test_without_a_supervised_token_the_loss_is_zero():
    states, weight, _ = leaves()
    loss = fused_loss(states, Head(weight), labels=torch.full((3, 11), -100))
    loss.backward()
    assert loss == 0 and not states.grad.any()


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_drawn_tokens_give_the_forward_kls_gradient_on_average(temperature):
    logits, theirs, repeats = torch.randn(1, 50, requires_grad=True), 2 * torch.randn(1, 50), 2000
    draws = losses.draw_tokens(theirs.expand(repeats, -1), 14, (torch.arange(repeats) + 0.5) / repeats, temperature)
    sampled = fused_loss(logits.expand(repeats, -1), Head(None), teacher_samples=draws, temperature=temperature)
    exact = fused_loss(logits, Head(None), theirs, Head(None), temperature=temperature)
    torch.testing.assert_close(*(torch.autograd.grad(own, logits) for own in (sampled, exact)), atol=2e-4, rtol=0)
    with pytest.raises(ValueError, match="only the forward KL"):
        fused_loss(logits, Head(None), teacher_samples=draws[:1], loss="jsd")


def test_a_token_without_probability_is_never_drawn():
    logits = torch.tensor([[-torch.inf, 0.0, 0.0, -torch.inf]]).expand(2, -1)
    assert set(losses.draw_tokens(logits, 28, torch.tensor([0.0, 1 - 2**-24])).flatten().tolist()) == {1, 2}


def test_forward_kl_covers_two_peaks_and_reverse_kl_picks_one():
    at = torch.arange(50.0)
    teacher = torch.logaddexp(-((at - 12) ** 2) / 8, -((at - 38) ** 2) / 8)[None]

    def mass_near_each_peak_and_between(loss):
        shape = torch.tensor([17.0, 0.5], requires_grad=True)
        optimizer = torch.optim.Adam([shape], 0.1)
        for _ in range(400):
            logits = (-(((at - shape[0]) / shape[1].exp()) ** 2) / 2)[None]
            optimizer.zero_grad()
            fused_loss(logits, Head(None), teacher, Head(None), loss=loss).backward()
            optimizer.step()
        return [float(part.sum()) for part in logits.detach().softmax(-1)[0].split([19, 13, 18])]

    assert min(mass_near_each_peak_and_between("forward-kl")) > 0.25
    assert mass_near_each_peak_and_between("reverse-kl")[0] > 0.99


def test_spans_compare_the_likelihood_of_the_same_text():
    own, theirs = torch.tensor([0.5, 0.4, 0.9, 0.3]).log(), torch.tensor([0.6, 0.5, 0.2]).log()
    found = losses.span_divergence(own, theirs, torch.tensor([0, 0, 1, -1]), torch.tensor([0, 1, 1]))
    p, q = torch.tensor([0.6, 0.1]), torch.tensor([0.2, 0.9])
    torch.testing.assert_close(found, p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log())


@pytest.mark.real
@pytest.mark.parametrize("loss", ["forward-kl", "jsd"])
def test_compiled_chunks_give_the_same_value_and_gradient(monkeypatch, loss):
    """As on CUDA. It needs a C++ compiler."""
    from tutee.losses import fused

    states, weight, theirs, head = (torch.randn(size, 16) for size in (90, 300, 90, 300))
    labels, found = torch.randint(300, (90,)), []
    for kinds in (set(), {"cpu"}):
        monkeypatch.setattr(fused, "COMPILED_ON", kinds)
        value = fused.fused_loss(
            states, fused.Head(weight.requires_grad_(), soft_cap=9.0), theirs, fused.Head(head), labels, loss=loss
        )
        found.append((value, *torch.autograd.grad(value, weight)))
    assert {"cpu"} == fused.COMPILED_ON
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(*found, strict=True))
