"""Distillation losses as plain functions and modules on tensors, for a training loop of one's own."""

from tutee.losses.balance import GradientBalance, balanced_weight, gradient_balance, pull_ratio
from tutee.losses.divergences import dist, dkd, forward_kl, jsd, logit_mse, reverse_kl, skew_kl, standardised_kl
from tutee.losses.soft_targets import SoftTargetLoss, hard_term, is_labelled, soft_target_loss, soft_term, yes_no_logits

__all__ = [
    "GradientBalance",
    "SoftTargetLoss",
    "balanced_weight",
    "dist",
    "dkd",
    "forward_kl",
    "gradient_balance",
    "hard_term",
    "is_labelled",
    "jsd",
    "logit_mse",
    "pull_ratio",
    "reverse_kl",
    "skew_kl",
    "soft_target_loss",
    "soft_term",
    "standardised_kl",
    "yes_no_logits",
]
