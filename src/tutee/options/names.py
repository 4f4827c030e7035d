"""The names of tasks, losses and metrics, and of the cases in which an option does anything."""

from collections.abc import Mapping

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
DIFFUSION, REPRESENTATION = "diffusion", "representation"
OWN_TEACHERS = EMA, SELF = "ema", "self"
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
    ("data", "seed_tasks", "topics"),
)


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
WITH_MIXTURES = "a classifier or an embedding model of text, not behind an API"
WITH_IMAGES, WITH_IMAGE_MODULE = "images", "images and a plain torch module"
WITH_FEATURES, WITH_LORA = "--features", "--lora"
WITH_ON_POLICY, WITH_SAME_WIDTH = "--on-policy", "language models of one width and tokenizer"
WITH_DRAWS, WITH_TEACHER_ANSWERS = (
    "answers that are generated to learn from or to print",
    "answers that are generated once",
)


WITH_API, WITH_PROMPTED = "a teacher behind an API", "a chat or NLI model as a classifier"
WITH_TEACHER, WITH_JUDGE = "--teacher", "--judge"
WITH_DATA, WITH_TOPICS, WITH_PRINCIPLES = (
    "--data",
    "--topics",
    "--principles",
)
WITH_DIFFUSION, WITH_GUIDANCE = "a diffusion model", "a diffusion pipeline that reads prompts"
WITH_OWN_SAMPLES = "a diffusion model that learns from its own samples"
WITH_EMA, WITH_EXITS = "--teacher ema", "--teacher self"


def holding(conditions: Mapping[str, object]) -> set[str]:
    """The cases whose condition is true."""
    return {name for name, holds in conditions.items() if holds}


SECTIONS = {
    "Text, tables and classes": (
        *(WITH_TEXT, WITH_COLUMNS, WITH_NAMES, WITH_LABELS, WITH_CLASSES),
        *(WITH_LOGITS, WITH_MIXTURES, WITH_TRANSFORMERS, WITH_VECTORS),
    ),
    "A student cut from the teacher": (WITH_CUT,),
    "Modules and functions of your own": (WITH_MODULE, WITH_CALLABLE, WITH_OWN_CODE),
    "Images": (WITH_IMAGES, WITH_IMAGE_MODULE),
    "Language models": (
        *(WITH_LANGUAGE, WITH_PROMPTS, WITH_GENERATION, WITH_DRAWS, WITH_TEACHER_ANSWERS),
        *(WITH_LORA, WITH_ON_POLICY, WITH_SAME_WIDTH),
    ),
    "APIs": (WITH_API,),
    "Diffusion models": (WITH_DIFFUSION, WITH_GUIDANCE, WITH_OWN_SAMPLES),
    "Self-distillation": (WITH_EMA,),
}
"""The headings of `--help`. An option stands under that of its first case."""

OTHER_NAMES = {
    "lr": "learning_rate",
    "output": "out",
    "output_dir": "out",
    "num_train_epochs": "epochs",
    "max_steps": "steps",
    "alpha": "teacher_weight",
    "report_to": "track",
    "dataset": "data",
}
"""What other tools call an option, for the hint in an error."""
