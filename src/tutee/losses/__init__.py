"""Distillation losses as plain functions and modules on tensors, for a training loop of one's own."""

from tutee.losses.balance import GradientBalance, balanced_weight, gradient_balance, pull_ratio
from tutee.losses.consistency import byol_loss, dino_loss
from tutee.losses.diffusion import Level, as_prediction, ddim_step, denoised, progressive_loss, progressive_target
from tutee.losses.divergences import (
    dist,
    dkd,
    draw_tokens,
    forward_kl,
    jsd,
    logit_mse,
    reverse_kl,
    sampled_cross_entropy,
    skew_kl,
    standardised_kl,
    top_k_buckets,
)
from tutee.losses.features import attention_kl, attention_transfer, cosine_loss, hint_loss, relation_loss
from tutee.losses.fused import Head, fused_loss
from tutee.losses.soft_targets import SoftTargetLoss, hard_term, is_labelled, soft_target_loss, soft_term, yes_no_logits
from tutee.losses.spans import span_divergence

__all__ = [
    "GradientBalance",
    "Head",
    "Level",
    "SoftTargetLoss",
    "as_prediction",
    "attention_kl",
    "attention_transfer",
    "balanced_weight",
    "byol_loss",
    "cosine_loss",
    "ddim_step",
    "denoised",
    "dino_loss",
    "dist",
    "dkd",
    "draw_tokens",
    "forward_kl",
    "fused_loss",
    "gradient_balance",
    "hard_term",
    "hint_loss",
    "is_labelled",
    "jsd",
    "logit_mse",
    "progressive_loss",
    "progressive_target",
    "pull_ratio",
    "relation_loss",
    "reverse_kl",
    "sampled_cross_entropy",
    "skew_kl",
    "soft_target_loss",
    "soft_term",
    "span_divergence",
    "standardised_kl",
    "top_k_buckets",
    "yes_no_logits",
]
