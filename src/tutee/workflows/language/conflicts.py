"""Options for language models that cannot go together."""

import os

from tutee import extras, processes
from tutee import options as case
from tutee.errors import TuteeError, choice_hint, refuse_any
from tutee.models import specs
from tutee.options import TOKEN_LOSSES, TrainOptions


def refuse_conflicts(options: TrainOptions, origin: str, local_causal: bool) -> None:
    """`origin` is the student's: cut, fresh or trained. `local_causal` is said of the teacher."""
    if isinstance(options.loss, str) and options.loss not in TOKEN_LOSSES and not specs.is_import(options.loss):
        hint = choice_hint(None if options.loss in case.LOSSES else options.loss, TOKEN_LOSSES)
        raise TuteeError(f"There is no loss {options.loss} for language models. {hint}")
    stored = origin == "trained" and isinstance(options.student, str | os.PathLike)
    conflicts = {
        "--teacher-cache sampled holds enough only for forward-kl without --cosine-weight. Use exact or none.": (
            options.teacher_cache == "sampled" and (options.loss != "forward-kl" or options.cosine_weight)
        ),
        "--policy-gradient is a gradient of reverse-kl. Leave --loss out.": (
            options.policy_gradient and options.loss != "reverse-kl"
        ),
        "--on-policy draws the student's answers, so --sampling-temperature must be above 0.": (
            options.on_policy and options.sampling_temperature == 0
        ),
        "--on-policy 1 leaves no step for --sequence-level. Lower it.": (
            options.on_policy == 1 and options.sequence_level
        ),
        "--on-policy learns from the teacher alone. Raise --teacher-weight above 0.": (
            options.on_policy and options.teacher_weight == 0
        ),
        "Adapters alone need a stored model to stand on. Leave --no-merge-lora out, or name a --student.": (
            options.merge_lora is False and not stored
        ),
        "--shard spreads a model over processes. Give --processes 2 or more.": (
            options.shard and processes.count() == 1
        ),
        "--shard cannot go with --features or --precision fp16. Leave one out.": (
            options.shard and (options.features or options.precision == "fp16")
        ),
        "A sharded teacher must be a local causal model, and no student is cut from it. Name a --student.": (
            options.shard in ("teacher", "both") and (origin == "cut" or not local_causal)
        ),
        "--features reads the layers of a plain model. Leave it or --lora out.": options.lora and options.features,
        "--lora freezes the student, and fresh weights must all train. Leave it out.": (
            options.lora and origin == "fresh"
        ),
    }
    refuse_any(conflicts)
    if options.lora:
        extras.require("lora", "--lora")
