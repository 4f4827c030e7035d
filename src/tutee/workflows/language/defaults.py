"""What the options that were left out become, for this language student and this much text."""

import math
from typing import Any

import numpy as np

from tutee.models.language import LanguageModel
from tutee.options import MASKED, TrainOptions

MIN_STEPS = 30
STEP_TOKENS, LARGE_STEP_TOKENS, MANY_TOKENS = 1500, 32768, 50_000_000
# The learning rate times the student's width. The further it is from a working model, the more it must move.
RATES = {"trained": 0.06, "cut": 0.2, "fresh": 0.5}
# A student that must first learn the language gains more from the teacher than one that only adapts to the data.
TEACHER_WEIGHTS = {"trained": 0.5, "cut": 0.8, "fresh": 0.8}
# DistilBERT weighs its soft, hard and cosine terms 5 : 2 : 1, at a temperature of 2.
MASKED_TEACHER_WEIGHT, MASKED_COSINE_WEIGHT, MASKED_TEMPERATURE = 0.71, 0.14, 2.0
ROLLOUT_STEPS = 4
CHECKPOINT_SECONDS = 300


def recipe_defaults(
    options: TrainOptions, student: LanguageModel, origin: str, sizes: np.ndarray, same_width: bool
) -> dict[str, Any]:
    """The values for `options.replace`, from the training rows' numbers of tokens. Length is stated in steps."""
    rows, masked = len(sizes), student.kind == MASKED
    wanted = STEP_TOKENS if sizes.sum() < MANY_TOKENS else LARGE_STEP_TOKENS
    batch_size = min(rows, options.batch_size or int(np.clip(2 ** round(math.log2(wanted / sizes.mean())), 4, 256)))
    # More text needs fewer passes. Fresh masks make each pass new.
    epochs = options.epochs or np.clip(2400 / math.sqrt(sizes.sum()), 1, 3) * (2 if masked or origin == "fresh" else 1)
    steps = math.ceil(round(epochs * rows / batch_size, 6))
    width = student.model.get_input_embeddings().weight.shape[1]
    rate = RATES[origin] / width * (4 if options.lora else 1)
    rate *= 2 if "t5" in student.model.config.model_type else 1  # its weights are much larger than others'
    usual = {
        "steps": steps if options.epochs else max(steps, MIN_STEPS),
        "learning_rate": float(f"{min(rate, 3e-3):.2g}"),
        "optimizer": "adamw",
        "warmup": options.usual_warmup(),
        "temperature": MASKED_TEMPERATURE if masked else 1.0,
        "cosine_weight": MASKED_COSINE_WEIGHT if masked and origin == "cut" and same_width else 0.0,
        "checkpoint_seconds": CHECKPOINT_SECONDS,
        "rollout_steps": ROLLOUT_STEPS,
        "merge_lora": True,
    }
    left_out = {name: value for name, value in usual.items() if getattr(options, name) is None}
    return left_out | {"epochs": None, "batch_size": batch_size}
