"""The options of `train` and `study`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tutee.errors import listed
from tutee.options import names as case
from tutee.options.base import (
    Count,
    ExpandedPath,
    Function,
    Positive,
    Share,
    as_class_weight,
    as_features,
    as_list,
    as_number,
    as_rank,
    option,
)
from tutee.options.names import FEATURES, LOSSES
from tutee.options.running import DecodingOptions, ScoringOptions


class TrainOptions(DecodingOptions, ScoringOptions):
    teacher: Any = option(
        ...,
        "A hub name, a folder, openai:MODEL, anthropic:MODEL, vllm:MODEL or package.module:factory. Several are an "
        "ensemble. "
        "With ema or self the student teaches itself.",
    )
    data: Any = option(None, f"{ScoringOptions.model_fields['data'].description} A diffusion model can do without.")
    student: Any = option(
        None,
        "A hub name, a folder, a config file or package.module:factory. Default: cut from a transformers "
        "teacher, else MiniLM-L6 for text, SmolLM2-135M for prompts and an MLP for the rest. tiny and tinyllama are "
        "fresh causal models.",
    )
    out: ExpandedPath | None = option(None, "The folder for the student and its report.", changes_result=False)
    overwrite: bool = option(False, "Replace the run that is in --out.", changes_result=False)
    dry_run: bool | None = option(
        None, "Estimate requests and tokens, and ask nothing.", case.WITH_API, changes_result=False
    )
    unlabelled: Any = option(None, "More rows to train on, or all of them. Their labels, if any, are not read.")
    eval_data: Any = option(None, "The rows that the report scores. Default: held out of --data.")
    validation_data: Any = option(None, "Rows that steer training, best unseen by the teacher.")
    validation_share: Annotated[float, Field(ge=0, le=0.5)] | None = option(
        None,
        "The share held out to steer training; 0 keeps the last step. "
        "Default: 0.1, up to 1,000 rows, or 100 for a language model.",
    )
    group_column: str | None = option(None, "Rows with one value in this column stay on one side of a split.")
    allow_duplicates: bool = option(False, "Treat equal rows as different cases, free to be on both sides.")
    speedup: Annotated[float, Field(gt=1), BeforeValidator(as_number)] | None = option(
        None, "How many times faster a cut student answers one typical row. Default: 2.", case.WITH_CUT, case.WITH_EXITS
    )
    student_layers: Count | None = option(
        None,
        "The layers that a cut student keeps, or the blocks before the chosen exit.",
        case.WITH_CUT,
        case.WITH_EXITS,
    )
    student_parameters: Annotated[Count, BeforeValidator(as_number)] | None = option(
        None, "The most parameters that a cut student has, such as 10M.", case.WITH_CUT
    )
    kept_layers: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(as_list), Field(min_length=1)] | None = (
        option(
            None,
            "Which layers it keeps, from 0: 0,2,5. Default: by importance, or evenly if masked.",
            case.WITH_CUT,
        )
    )
    student_width: Count | None = option(None, "Its hidden size, which the number of heads follows.", case.WITH_CUT)
    student_units: Count | None = option(None, "Its feed-forward units in each layer.", case.WITH_CUT)
    features: Annotated[list[str] | None, BeforeValidator(as_features)] = option(
        None,
        f"Also match inner layers: {listed(FEATURES)}, or several. fitnet:STUDENT=TEACHER names two layers. "
        "Default: none, or attention for an image student from a config file.",
    )
    feature_weight: Positive | None = option(
        None, "How hard the features pull, against all other terms. Default: 1.", case.WITH_FEATURES
    )
    views: Annotated[int, Field(ge=1, le=1000)] | None = option(
        None,
        "The views of each training image that the teacher answers: itself and seeded crops. "
        "Default: one for every 3 epochs, from 2 to 8; 1 for a callable teacher.",
        case.WITH_IMAGES,
    )
    flip: bool | None = option(
        None, "Mirror half of the crops. Not for letters, digits or directions.", case.WITH_IMAGES, case.WITH_EMA
    )
    teacher_weight: Share | Literal["auto"] = option(
        "auto", "The share of the teacher's term, 0 to 1. auto: by what the teacher proves on your labels."
    )
    temperature: Positive | None = option(
        None,
        "Softens both models' outputs in the teacher's term. "
        "Default: 4; for taggers and masked models 2; for other language models 1.",
        case.WITH_LOGITS,
    )
    loss: Function = option(
        "forward-kl",
        f"The teacher's term: {listed(LOSSES)}, or a function. With --on-policy it is reverse-kl unless given.",
        case.WITH_LOGITS,
    )
    cosine_weight: Annotated[float, Field(ge=0)] | None = option(
        None,
        "The weight of a cosine loss on the last hidden states. Default: 0.14 for a masked model that is cut, else 0.",
        case.WITH_SAME_WIDTH,
    )
    sequence_level: bool | None = option(
        None,
        "Train on the teacher's answers, not the data's. Default: only for prompts that have none.",
        case.WITH_PROMPTS,
    )
    on_policy: Share | None = option(
        None, "The share of steps on the student's own answers. Default: 0.", case.WITH_PROMPTS
    )
    rollout_steps: Count | None = option(
        None, "The steps whose answers the student draws at once; 1 is never stale. Default: 4.", case.WITH_ON_POLICY
    )
    policy_gradient: bool | None = option(None, "Add MiniLLM's reward for later tokens.", case.WITH_ON_POLICY)
    teacher_cache: Literal["auto", "exact", "sampled", "none"] | None = option(
        None,
        "exact keeps last hidden states, sampled 56 bytes a token (forward-kl only), none asks at every step. "
        "Default: auto, the first that fits the disk.",
        case.WITH_GENERATION,
    )
    lora: Annotated[Count | None, BeforeValidator(as_rank)] = option(
        None, "Train only low-rank adapters of this rank; 16 if none is given.", case.WITH_LANGUAGE
    )
    merge_lora: bool | None = option(None, "Save one plain model, not the adapters alone. Default: on.", case.WITH_LORA)
    recompute: bool | None = option(
        None,
        "Keep fewer activations and compute them again. Default: where memory is short.",
        case.WITH_LANGUAGE,
        changes_result=False,
    )
    class_weight: Annotated[Literal["balanced"] | dict[str, Positive] | None, BeforeValidator(as_class_weight)] = (
        option(None, "balanced, or weights by name: spam=5,ham=1.", case.WITH_CLASSES)
    )
    mixtures: Annotated[int, Field(ge=0)] | None = option(
        None,
        "Extra rows, each mixed from two and labelled by the teacher. Default: some, unless a length is given.",
        case.WITH_MIXTURES,
    )
    sampling_steps: Count | None = option(
        None, "The steps that the student ends with. Default: 4.", case.WITH_DIFFUSION
    )
    teacher_steps: Count | None = option(
        None,
        "The teacher's steps: --sampling-steps, doubled once or more. Default: the first such from 50.",
        case.WITH_DIFFUSION,
    )
    guidance_scale: Annotated[float, Field(ge=0)] | None = option(
        None, "The teacher's guidance, which the student learns by heart. Default: the pipeline's.", case.WITH_GUIDANCE
    )
    teacher_samples: Count | None = option(
        None,
        "The samples that the teacher draws to train on. Default: by the length, up to 4,096.",
        case.WITH_OWN_SAMPLES,
    )
    feature_extractor: Any = option(
        None,
        "The image model on whose features the Fréchet distance is taken. Default: none, so 16 by 16 pixels.",
        case.WITH_DIFFUSION,
        changes_result=False,
    )
    method: Literal["mean-teacher", "dino", "byol"] | None = option(
        None,
        "How the average teaches. Default: mean-teacher if any training row has a label, else dino.",
        case.WITH_EMA,
    )
    momentum: Annotated[float, Field(gt=0, lt=1)] | None = option(
        None,
        "What the average keeps at the first step; it rises to 1. Default: 0.996, or less in a short run.",
        case.WITH_EMA,
    )
    control: bool = option(True, "Also train the student without the teacher, where there are labels.")
    epochs: Positive | None = option(None, "Passes over the training rows. Default: by their number.")
    steps: Count | None = option(
        None, "Optimiser steps, in place of --epochs. For a diffusion model, those of each stage."
    )
    batch_size: Count | None = option(None, "Rows in an optimiser step. Default: by the task and the data.")
    micro_batch_size: Count | None = option(
        None, "The most rows in one forward pass; gradients accumulate over a step.", changes_result=False
    )
    learning_rate: Positive | None = option(None, "The peak learning rate. Default: by the student.")
    optimizer: Literal["adamw", "lazy-adamw", "adam", "sgd"] | None = option(
        None, "lazy-adamw updates only the embeddings that a step used. Default: that on CPU, else adamw."
    )
    schedule: Literal["linear", "cosine", "constant"] = option("linear", "How the learning rate decays.")
    warmup: Annotated[float, Field(ge=0, lt=1)] | None = option(
        None, "The share of steps over which the rate rises. Default: 0.06, or 0 on a constant schedule."
    )
    weight_decay: Annotated[float, Field(ge=0)] = option(0.01, "Weight decay on matrices.")
    clip: Annotated[float, Field(ge=0)] = option(1.0, "The limit on the gradient's norm; 0 for none.")
    dropout: bool = option(False, "Train with the dropout in the student's config.", case.WITH_TRANSFORMERS)
    processes: Annotated[int, Field(ge=1, le=1024)] | None = option(
        None,
        "The processes that train, each on a GPU of its own or some cores. Default: 1, or those of torchrun.",
        changes_result=False,
    )
    shard: Literal["student", "teacher", "both"] | None = option(
        None,
        "What is spread over the processes with FSDP2: a teacher too large for one device, or a student too large to "
        "train on one.",
        case.WITH_LANGUAGE,
        changes_result=False,
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = option(
        "auto",
        "The arithmetic of training. auto, unless the student is small: bf16 where it is native, and scaled fp16 on "
        "an older GPU.",
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(0, "Seeds new weights and the order of rows.")
    checkpoint_seconds: Annotated[float, Field(ge=0)] | None = option(
        None, "The time between checkpoints. Default: 60, or 300 for a language model.", changes_result=False
    )
    track: Annotated[list[Literal["tensorboard", "wandb"]] | None, BeforeValidator(as_list)] = option(
        None, "Also send curves and scores to tensorboard, in --out, or to wandb, or both.", changes_result=False
    )

    def usual_warmup(self) -> float:
        return 0.06 * (self.schedule != "constant") if self.warmup is None else self.warmup


class StudyOptions(TrainOptions):
    data: Any = ScoringOptions.model_fields["data"]
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], BeforeValidator(as_list)] | None = option(
        None, "The seeds to repeat each arm with: 1,2,3. Default: --seed and the two after it."
    )
    temperatures: Annotated[list[Positive], BeforeValidator(as_list)] = option([], "Sweep these: 1,2,4,8.")
    teacher_weights: Annotated[list[Share], BeforeValidator(as_list)] = option([], "Sweep these: 0.1,0.5,0.9.")
    losses: Annotated[list[Function], BeforeValidator(as_list)] = option([], "Sweep these: dkd,dist.")
    label_counts: Annotated[list[Count], BeforeValidator(as_list)] = option(
        [], "Sweep the number of labels kept: 50,200."
    )
