import pytest
import torch

from tutee import losses
from tutee.losses import Head, fused_loss

LOGITS, LABELS = torch.zeros(2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.jsd(LOGITS, LOGITS, beta=1), "between 0 and 1, not 1"),
        (lambda: losses.soft_target_loss(LOGITS, LOGITS, loss="kl"), "no loss 'kl'. Choose from: forward-kl"),
        (lambda: fused_loss(LOGITS, Head(None), labels=LABELS, reduction="none"), "'mean' or 'sum', not 'none'"),
        (lambda: fused_loss(LOGITS, Head(None), LOGITS), "states and its head together"),
        (lambda: fused_loss(LOGITS, Head(None)), "Give labels, a teacher, or both"),
    ],
)
def test_a_mistaken_call_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_second_backward_through_the_fused_loss_is_refused():
    loss = fused_loss(LOGITS.clone().requires_grad_(), Head(None), labels=LABELS)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="hands over its gradient once"):
        loss.backward()
