"""Every option, declared once: its name, type, default and help. The shell, YAML and Python all read these."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tutee.errors import TuteeError, flag, listed, nearest, shorten

LOSSES = ("forward-kl", "reverse-kl", "jsd", "skew-kl", "logit-mse", "dkd", "dist", "standardised-kl")
METRICS = ("accuracy", "macro-f1", "micro-f1", "balanced-accuracy")
TEXT, TENSOR, TABLE = "text-classification", "tensor-classification", "table-classification"
IMAGE = "image-classification"
CLASSIFIERS = (TEXT, TENSOR, TABLE, IMAGE)
LANGUAGE_MODELS = CAUSAL, SEQ2SEQ, MASKED = "causal-lm", "seq2seq-lm", "masked-lm"
TAGGING, REGRESSION, TEXT_VECTORS, IMAGE_VECTORS = (
    "token-classification",
    "text-regression",
    "text-embedding",
    "image-embedding",
)
ENCODERS = (TAGGING, REGRESSION, TEXT_VECTORS, IMAGE_VECTORS)
FEATURES = ("fitnet", "attention", "hidden", "relations")
TEXT_METRICS = ("perplexity", "bits-per-byte", "rouge-l", "bleu", "chrf", "exact-match")
TOKEN_LOSSES = LOSSES[:4]
RIVALS = (
    ("epochs", "steps"),
    ("speedup", "student_layers", "student_parameters", "kept_layers"),
    ("speedup", "student_parameters", "student_width"),
    ("speedup", "student_parameters", "student_units"),
    ("beams", "sampling_temperature"),
    ("validation_data", "validation_share"),
)


def _as_list(value: Any) -> Any:
    """Accept `a,b` from the shell, and one value where a list is allowed."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    if hasattr(value, "tolist"):
        return value.tolist()
    return [value] if isinstance(value, int | float) else value


def _as_names(value: Any) -> Any:
    value = _as_list(value)
    return [str(name) for name in value] if isinstance(value, list | tuple | range) else value


def _as_class_weight(value: Any) -> Any:
    if isinstance(value, str) and "=" in value:
        return dict(part.rpartition("=")[::2] for part in _as_list(value))
    return {str(name): weight for name, weight in value.items()} if isinstance(value, Mapping) else value


def _as_features(value: Any) -> Any:
    """Also accept {"fitnet": [("student.layer", "teacher.layer")], "attention": None}."""
    if not isinstance(value, Mapping):
        return [] if value == "none" else _as_list(value)
    wishes = []
    for kind, pairs in value.items():
        pairs = pairs.items() if isinstance(pairs, Mapping) else [pairs] if isinstance(pairs, str | tuple) else pairs
        named = (
            [pair if isinstance(pair, str) else "=".join(pair) for pair in pairs if pair]
            if pairs is not True and pairs
            else []
        )
        wishes += [f"{kind}:{pair}" for pair in named] or [kind]
    return wishes


def _as_rank(value: Any) -> Any:
    return {"true": 16, "false": None}.get(str(value).lower(), value)


Names = Annotated[list[str], BeforeValidator(_as_names), Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Function = str | Callable[..., Any]
ExpandedPath = Annotated[Path, BeforeValidator(lambda v: Path(v).expanduser() if isinstance(v, str) else v)]


def option(default: Any, text: str, only: str | None = None, *, changes_result: bool = True) -> Any:
    """Declare an option. `only` names the case in which it does anything, as `Options.refuse_idle` checks."""
    extra: dict[str, Any] = {"only": only, "changes_result": changes_result}
    return Field(default, description=text, json_schema_extra=extra)


WITH_TEXT, WITH_COLUMNS = "text", "a table of features"
WITH_MODULE, WITH_CALLABLE = "a plain torch module", "a callable teacher"
WITH_OWN_CODE, WITH_CUT = "a callable or plain module as teacher", "a student cut from the teacher"
WITH_TRANSFORMERS = "a transformers student"
WITH_CLASSES, WITH_LANGUAGE = "a classifier", "a language model"
WITH_PROMPTS, WITH_GENERATION = "a language model and prompts", "a causal or encoder-decoder language model"
WITH_LABELS, WITH_NAMES = (
    "a classifier, a tagger, a regressor or an embedding model of text",
    "a classifier or a tagger",
)
WITH_LOGITS, WITH_VECTORS = "a classifier, a tagger or a language model", "an embedding model of text"
WITH_MIXTURES = "a classifier or an embedding model of text"
WITH_IMAGES, WITH_IMAGE_MODULE = "images", "images and a plain torch module"
WITH_FEATURES, WITH_LORA = "--features", "--lora"
WITH_ON_POLICY, WITH_SAME_WIDTH = "--on-policy", "language models of one width and tokenizer"
WITH_DRAWS, WITH_TEACHER_ANSWERS = (
    "answers that are generated to learn from or to print",
    "answers that are generated once",
)


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in cls.model_fields:
                guess = nearest(str(name), cls.model_fields)
                hint = f"Did you mean {guess}?" if guess else "The help lists the options."
                raise TuteeError(f"There is no option {name}. {hint}")
        try:
            return cls(**{name: value for name, value in values.items() if value is not None})
        except ValidationError as failure:
            problems = failure.errors()
            name = str(problems[0]["loc"][0])
            if problems[0]["type"] == "missing":
                raise TuteeError(f"{flag(name)} is needed. {cls.model_fields[name].description}") from None
            reasons = (p["msg"].removeprefix("Input should be ") for p in problems if p["loc"][0] == name)
            given = shorten(repr(values[name]))
            raise TuteeError(f"{flag(name)} cannot be {given}. Expected: {' or '.join(reasons)}.") from None

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        for rivals in RIVALS:
            given = [flag(name) for name in rivals if getattr(self, name, None) is not None]
            if len(given) > 1:
                raise TuteeError(f"{' and '.join(given)} say the same thing two ways. Give one of them.")
        return self

    def replace(self, **values: Any) -> Self:
        return self.model_copy(update=values)

    @classmethod
    def trait(cls, name: str, trait: str) -> Any:
        extra = cls.model_fields[name].json_schema_extra
        assert isinstance(extra, dict)
        return extra[trait]

    @classmethod
    def help(cls, name: str) -> str:
        """The option's text, with its choices and its default where the text does not give them."""
        field = cls.model_fields[name]
        kinds = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
        choices = [choice for kind in kinds for choice in get_args(kind)]
        text = f"{field.description}"
        if not all(choice in text for choice in choices):
            text += f" One of {listed(choices)}."
        if not field.is_required() and field.default is not False and field.default not in (None, []):
            text += f" Default: {'on' if field.default is True else field.default}."
        return text

    def applicable(self, cases: set[str]) -> list[str]:
        return [name for name in type(self).model_fields if self.trait(name, "only") in {None, *cases}]

    def refuse_idle(self, cases: set[str]) -> None:
        """Raise for an option that was given and does nothing, where only `cases` hold."""
        useful = self.applicable(cases)
        for name in sorted(self.model_fields_set - set(useful)):
            guess = nearest(name, useful)
            hint = f", or did you mean {flag(guess)}?" if guess else "."
            needs = self.trait(name, "only")
            raise TuteeError(f"{flag(name)} does nothing here: it needs {needs}. Leave it out{hint}")


class CacheOptions(Options):
    cache_dir: ExpandedPath | None = option(
        None,
        "Where teachers' outputs are kept. Default: TUTEE_CACHE_DIR, or the user's cache folder.",
        changes_result=False,
    )

    def cache_folder(self) -> Path:
        from platformdirs import user_cache_dir

        return self.cache_dir or Path(os.environ.get("TUTEE_CACHE_DIR") or user_cache_dir("tutee")).expanduser()


class ClearOptions(CacheOptions):
    teacher: str | None = option(None, "Only this teacher, by its name or id in the list.")
    paid: bool = option(False, "Also remove the answers of callable teachers, which may have cost money.")


class DemoOptions(CacheOptions):
    out: ExpandedPath = option(Path("tutee-demo"), "The folder for the student and its report.")


class RunOptions(CacheOptions):
    """What every verb that reads rows and runs a model needs."""

    data: Any = option(
        ...,
        "The rows: a CSV, TSV, JSONL, JSON, Parquet, text, CoNLL, NPY or NPZ file, "
        "a folder of images, or hf:NAME:SPLIT.",
    )
    text_column: Names | None = option(None, "The column of texts, or two for pairs: a,b.", WITH_TEXT)
    feature_columns: Names | None = option(None, "The columns that the models read: a,b,c.", WITH_COLUMNS)
    labels: Names | None = option(
        None,
        "The classes' names, in the order of the teacher's outputs: a,b,c. "
        "For a tagger, what the numbers in the data stand for.",
        WITH_NAMES,
    )
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = option(
        None, "The side of the square that a plain module reads. Default: the images' own size.", WITH_IMAGE_MODULE
    )
    query_prefix: str | None = option(None, "Goes before each query. Default: the model's own.", WITH_VECTORS)
    passage_prefix: str | None = option(None, "Goes before each passage. Default: the model's own.", WITH_VECTORS)
    prompt_column: str | None = option(None, "The column of prompts.", WITH_PROMPTS)
    instruction: str | None = option(None, "A text to put before each prompt.", WITH_PROMPTS)
    max_new_tokens: Count | None = option(
        None, "The longest answer that is generated. Default: by the answers in the data, else 256.", WITH_GENERATION
    )
    teacher_output: Literal["logits", "probabilities", "labels"] | None = option(
        None, "What a callable teacher returns. A plain module is taken to return logits.", WITH_OWN_CODE
    )
    teacher_id: str | None = option(
        None, "A name for a callable teacher, to cache it across runs. Change it when it changes.", WITH_CALLABLE
    )
    collate: Function | None = option(None, "Turns a list of rows into a plain module's input.", WITH_MODULE)
    read_logits: Function | None = option(None, "Takes the logits out of a plain module's output.", WITH_MODULE)
    max_length: Annotated[int, Field(ge=4)] | None = option(
        None,
        "Tokens kept of each row. Default: all that the model can read; to train a language model at most 1,024, "
        "or blocks of 512, or of 128 for a masked one.",
        WITH_TEXT,
    )
    teacher_precision: Literal["auto", "fp32", "bf16"] = option(
        "auto",
        "The arithmetic of a teacher, and of a language model that is only run. "
        "auto: bf16 where it is native and agrees with fp32 on a sample.",
    )
    device: str = option("auto", "cpu, cuda, cuda:1, mps. auto: a GPU if there is one.", changes_result=False)
    trust_remote_code: bool = option(False, "Run code that comes with a hub model.", changes_result=False)
    quiet: bool = option(False, "Show no progress.", changes_result=False)


class ModelOptions(Options):
    model: Any = option(..., "A folder written by `tutee train`, or a hub name.")
    factory: Function | None = option(None, "package.module:function that builds a saved module of your own.")


class DecodingOptions(Options):
    sampling_temperature: Annotated[float, Field(ge=0)] | None = option(
        None, "The temperature at which answers are drawn. Default: 0, which is greedy; on-policy 1.", WITH_DRAWS
    )
    beams: Count | None = option(None, "Find each answer by beam search of this width.", WITH_TEACHER_ANSWERS)


class PredictOptions(DecodingOptions, RunOptions, ModelOptions):
    fallback: Any = option(None, "A teacher that answers the rows on which the model is least confident.", WITH_CLASSES)
    threshold: Share | None = option(
        None, "The confidence below which --fallback answers. Default: the one in the model's report.", WITH_CLASSES
    )


class ScoringOptions(RunOptions):
    label_column: str | None = option(
        None, "The column of labels. A row with an empty label is unlabelled.", WITH_LABELS
    )
    completion_column: str | None = option(None, "The column of answers to the prompts.", WITH_PROMPTS)
    generations: Annotated[int, Field(ge=0)] | None = option(
        None,
        "The evaluation rows that each model answers for the report. Default: 32, or all if --metric scores answers.",
        WITH_GENERATION,
        changes_result=False,
    )
    task: (
        Literal[
            "text-classification",
            "tensor-classification",
            "table-classification",
            "image-classification",
            "token-classification",
            "text-regression",
            "text-embedding",
            "image-embedding",
            "causal-lm",
            "seq2seq-lm",
            "masked-lm",
        ]
        | None
    ) = option(None, "Only where the teacher and the data do not settle it.")
    multi_label: bool | None = option(
        None, "A row can have several classes. Default: as the teacher says.", WITH_CLASSES
    )
    metric: Function | None = option(
        None,
        f"What selects and is headlined: {listed(METRICS)}, or a function of (labels, predictions). "
        "Default: accuracy, or macro-f1 where classes are skewed. "
        f"For a language model, what is headlined: {listed(TEXT_METRICS)}. "
        "For other models, a score of their report.",
    )


class EvaluateOptions(ScoringOptions, ModelOptions):
    teacher: Any = option(None, "The teacher to compare with.")
    out: ExpandedPath | None = option(None, "A folder for report.html and report.json.")
    overwrite: bool = option(False, "Replace an earlier report in --out.")


class TrainOptions(DecodingOptions, ScoringOptions):
    teacher: Any = option(..., "A hub name, a folder or package.module:factory. Several are an ensemble.")
    student: Any = option(
        None,
        "A hub name, a folder, a config file or package.module:factory. Default: cut from a transformers "
        "teacher, else MiniLM-L6 for text and an MLP for the rest. tiny and tinyllama are fresh causal models.",
    )
    out: ExpandedPath | None = option(None, "The folder for the student and its report.", changes_result=False)
    overwrite: bool = option(False, "Replace the run that is in --out.", changes_result=False)
    unlabelled: Any = option(None, "More rows to train on. Their labels, if any, are not read.")
    eval_data: Any = option(None, "The rows that the report scores. Default: held out of --data.")
    validation_data: Any = option(None, "Rows that steer training, best unseen by the teacher.")
    validation_share: Annotated[float, Field(ge=0, le=0.5)] | None = option(
        None,
        "The share held out to steer training; 0 keeps the last step. "
        "Default: 0.1, up to 1,000 rows, or 100 for a language model.",
    )
    group_column: str | None = option(None, "Rows with one value in this column stay on one side of a split.")
    allow_duplicates: bool = option(False, "Treat equal rows as different cases, free to be on both sides.")
    speedup: Annotated[float, Field(gt=1)] | None = option(
        None, "How many times faster a cut student answers one typical row. Default: 2.", WITH_CUT
    )
    student_layers: Count | None = option(None, "The layers that a cut student keeps.", WITH_CUT)
    student_parameters: Count | None = option(None, "The most parameters that a cut student has.", WITH_CUT)
    kept_layers: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_as_list), Field(min_length=1)] | None = (
        option(
            None,
            "Which layers it keeps, from 0: 0,2,5. Default: by importance, or evenly if masked.",
            WITH_CUT,
        )
    )
    student_width: Count | None = option(None, "Its hidden size, which the number of heads follows.", WITH_CUT)
    student_units: Count | None = option(None, "Its feed-forward units in each layer.", WITH_CUT)
    features: Annotated[list[str] | None, BeforeValidator(_as_features)] = option(
        None,
        f"Also match inner layers: {listed(FEATURES)}, or several. fitnet:STUDENT=TEACHER names two layers. "
        "Default: none, or attention for an image student from a config file.",
    )
    feature_weight: Positive | None = option(
        None, "How hard the features pull, against all other terms. Default: 1.", WITH_FEATURES
    )
    views: Annotated[int, Field(ge=1, le=1000)] | None = option(
        None,
        "The views of each training image that the teacher answers: itself and seeded crops. "
        "Default: one for every 3 epochs, from 2 to 8; 1 for a callable teacher.",
        WITH_IMAGES,
    )
    flip: bool | None = option(None, "Mirror half of the crops. Not for letters, digits or directions.", WITH_IMAGES)
    teacher_weight: Share | Literal["auto"] = option(
        "auto", "The share of the teacher's term, 0 to 1. auto: by what the teacher proves on your labels."
    )
    temperature: Positive | None = option(
        None,
        "Softens both models' outputs in the teacher's term. "
        "Default: 4; for taggers and masked models 2; for other language models 1.",
        WITH_LOGITS,
    )
    loss: Function = option(
        "forward-kl",
        f"The teacher's term: {listed(LOSSES)}, or a function. With --on-policy it is reverse-kl unless given.",
        WITH_LOGITS,
    )
    cosine_weight: Annotated[float, Field(ge=0)] | None = option(
        None,
        "The weight of a cosine loss on the last hidden states. Default: 0.14 for a masked model that is cut, else 0.",
        WITH_SAME_WIDTH,
    )
    sequence_level: bool | None = option(
        None, "Train on the teacher's answers, not the data's. Default: only for prompts that have none.", WITH_PROMPTS
    )
    on_policy: Share | None = option(None, "The share of steps on the student's own answers. Default: 0.", WITH_PROMPTS)
    rollout_steps: Count | None = option(
        None, "The steps whose answers the student draws at once; 1 is never stale. Default: 4.", WITH_ON_POLICY
    )
    policy_gradient: bool | None = option(None, "Add MiniLLM's reward for later tokens.", WITH_ON_POLICY)
    teacher_cache: Literal["auto", "exact", "sampled", "none"] | None = option(
        None,
        "exact keeps last hidden states, sampled 56 bytes a token (forward-kl only), none asks at every step. "
        "Default: auto, the first that fits the disk.",
        WITH_GENERATION,
    )
    lora: Annotated[Count | None, BeforeValidator(_as_rank)] = option(
        None, "Train only low-rank adapters of this rank; 16 if none is given.", WITH_LANGUAGE
    )
    merge_lora: bool | None = option(None, "Save one plain model, not the adapters alone. Default: on.", WITH_LORA)
    recompute: bool | None = option(
        None,
        "Keep fewer activations and compute them again. Default: where memory is short.",
        WITH_LANGUAGE,
        changes_result=False,
    )
    class_weight: Annotated[Literal["balanced"] | dict[str, Positive] | None, BeforeValidator(_as_class_weight)] = (
        option(None, "balanced, or weights by name: spam=5,ham=1.", WITH_CLASSES)
    )
    mixtures: Annotated[int, Field(ge=0)] | None = option(
        None,
        "Extra rows, each mixed from two and labelled by the teacher. Default: some, unless a length is given.",
        WITH_MIXTURES,
    )
    control: bool = option(True, "Also train the student without the teacher, where there are labels.")
    epochs: Positive | None = option(None, "Passes over the training rows. Default: by their number.")
    steps: Count | None = option(None, "Optimiser steps, in place of --epochs.")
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
    dropout: bool = option(False, "Train with the dropout in the student's config.", WITH_TRANSFORMERS)
    precision: Literal["auto", "fp32", "bf16"] = option(
        "auto", "The arithmetic of training. auto: bf16 where it is native and the student is large enough."
    )
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(0, "Seeds new weights and the order of rows.")
    checkpoint_seconds: Annotated[float, Field(ge=0)] | None = option(
        None, "The time between checkpoints. Default: 60, or 300 for a language model.", changes_result=False
    )


class ExportOptions(RunOptions, ModelOptions):
    data: Any = option(None, "The rows on which the file is checked. Default: those of the model's run.")
    format: Literal["onnx"] = option("onnx", "The kind of file.")
    out: ExpandedPath = option(..., "The file to write.")
    int8: bool = option(False, "Store and multiply weights as 8-bit integers.")
    min_agreement: Share | None = option(
        None, "The least agreement with the model at which the file is kept. Default: 0.999, or 0.97 with --int8."
    )
    overwrite: bool = option(False, "Replace an earlier export at --out.")


class StudyOptions(TrainOptions):
    seeds: Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], BeforeValidator(_as_list)] | None = option(
        None, "The seeds to repeat each arm with: 1,2,3. Default: --seed and the two after it."
    )
    temperatures: Annotated[list[Positive], BeforeValidator(_as_list)] = option([], "Sweep these: 1,2,4,8.")
    teacher_weights: Annotated[list[Share], BeforeValidator(_as_list)] = option([], "Sweep these: 0.1,0.5,0.9.")
    losses: Annotated[list[Function], BeforeValidator(_as_list)] = option([], "Sweep these: dkd,dist.")
    label_counts: Annotated[list[Count], BeforeValidator(_as_list)] = option(
        [], "Sweep the number of labels kept: 50,200."
    )
