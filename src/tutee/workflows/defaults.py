"""What the options that were left out become, for this student and this much data."""

import math
from typing import Any

import numpy as np

from tutee.data.batching import Sampler
from tutee.errors import TuteeError
from tutee.options import TrainOptions
from tutee.tasks.network import Network, Pretrained
from tutee.tasks.text import TextNetwork

SMALL_MODEL_STEPS, MIN_SMALL_STEPS, MIN_STEPS = 5000, 800, 100
MANY_TEXTS = 10_000
VISITS_A_VIEW, MAX_VIEWS = 3, 8


def is_small(student: Network) -> bool:
    """Its steps cost so little that thousands of them take seconds."""
    return student.arithmetic("auto").small and not isinstance(student, TextNetwork) and not student.reads_images


def _learning_rate(student: Network, options: TrainOptions) -> float:
    config = getattr(student.model, "config", None)
    if student.reads_images and not hasattr(config, "num_attention_heads"):
        attends = any("attention" in type(module).__name__.lower() for module in student.modules())
        return 2e-4 if attends else 3e-3 if student.size()[0] < 2_000_000 else 1e-3
    if not isinstance(student, Pretrained):
        return 1e-2 if student.size()[0] < 10_000 else 3e-3 if is_small(student) else 1e-3
    width = getattr(config, "hidden_size", None) or student.model.get_input_embeddings().embedding_dim
    new_weights = str(options.student).endswith(".json")
    depth = 2 if new_weights else max(3, getattr(config, "num_hidden_layers", 12))
    return float(f"{min(2e-3, 0.3 / (width * depth)):.2g}")


def recipe_defaults(
    options: TrainOptions, student: Network, labelled: np.ndarray, unlabelled: np.ndarray, mixtures: int
) -> dict[str, Any]:
    """The values for `options.replace`. Length is stated in steps."""
    rows = len(labelled) + len(unlabelled)
    text = isinstance(student, TextNetwork)
    batch_size = options.batch_size or (
        (64 if rows >= MANY_TEXTS else 32) if text else 128 if is_small(student) else 64
    )
    if options.epochs:
        sampler = Sampler(labelled, np.concatenate([unlabelled, np.zeros(mixtures, int)]), batch_size, 0)
        steps = max(1, math.ceil(round(options.epochs * sampler.steps_per_epoch, 6)))
    else:
        # More rows need fewer passes. Mixtures take the place of repeats, and add no steps.
        epochs = np.clip(900 / math.sqrt(rows), 2, 20) * (3 if is_small(student) else 1)
        usual = math.ceil(epochs * Sampler(labelled, unlabelled, batch_size, 0).steps_per_epoch)
        steps = options.steps or max(usual, SMALL_MODEL_STEPS if is_small(student) else MIN_STEPS)
    if options.flip and options.views == 1:
        raise TuteeError("--flip mirrors crops, and one view has none. Give --views 2 or more.")
    views = math.ceil(steps * min(batch_size, rows) / rows / VISITS_A_VIEW)
    return {
        "views": (options.views or int(np.clip(views, 2, MAX_VIEWS))) if student.reads_images else None,
        "epochs": None,
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": options.learning_rate or _learning_rate(student, options),
        "optimizer": options.optimizer or ("lazy-adamw" if text and student.device.type == "cpu" else "adamw"),
        "warmup": options.usual_warmup(),
        "precision": student.arithmetic(options.precision, training=True).precision,
    }
