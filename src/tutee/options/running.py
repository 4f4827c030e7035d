"""The options of the verbs that run a model, and those that all verbs share."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from tutee.errors import listed
from tutee.options import names as case
from tutee.options.base import (
    Count,
    ExpandedPath,
    Function,
    Names,
    Options,
    Positive,
    Share,
    option,
)
from tutee.options.names import METRICS, TEXT_METRICS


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
    paid: bool = option(False, "Also remove the answers of APIs and callables, which may have cost money.")


class DemoOptions(CacheOptions):
    out: ExpandedPath = option(Path("tutee-demo"), "The folder for the student and its report.")


class DeviceOptions(CacheOptions):
    teacher_precision: Literal["auto", "fp32", "bf16"] = option(
        "auto",
        "The arithmetic of a teacher, and of a language model that is only run. "
        "auto: bf16 where it is native and agrees with fp32 on a sample.",
    )
    device: str = option("auto", "cpu, cuda, cuda:1, mps. auto: a GPU if there is one.", changes_result=False)
    trust_remote_code: bool = option(False, "Run code that comes with a hub model.", changes_result=False)
    quiet: bool = option(False, "Show no progress.", changes_result=False)


class ApiOptions(Options):
    base_url: str | None = option(
        None,
        "The server of an openai:, anthropic: or vllm: model, such as http://localhost:8080/v1. "
        "Default: OPENAI_BASE_URL or ANTHROPIC_BASE_URL, else the provider's own.",
        case.WITH_API,
    )
    max_requests: Annotated[int, Field(ge=0)] | None = option(
        None, "The most requests that the run sends, retries included.", case.WITH_API, changes_result=False
    )
    max_cost: Annotated[float, Field(ge=0)] | None = option(
        None, "The most that the run spends, at the two prices.", case.WITH_API, changes_result=False
    )
    input_price: Annotated[float, Field(ge=0)] | None = option(
        None, "The price of a million tokens that the model reads.", case.WITH_API, changes_result=False
    )
    output_price: Annotated[float, Field(ge=0)] | None = option(
        None, "The price of a million tokens that the model writes.", case.WITH_API, changes_result=False
    )
    concurrency: Annotated[int, Field(ge=1, le=512)] = option(
        16, "The requests in flight at once.", case.WITH_API, changes_result=False
    )
    request_timeout: Positive | None = option(
        None,
        "The seconds after which a silent request is sent again. Default: 60, and half a second for each new token.",
        case.WITH_API,
        changes_result=False,
    )


class RunOptions(DeviceOptions):
    """What every verb that reads rows and runs a model needs."""

    data: Any = option(
        ...,
        "The rows: a CSV, TSV, JSONL, JSON, Parquet, text, CoNLL, NPY or NPZ file, "
        "a folder of images, or hf:NAME:SPLIT.",
    )
    text_column: Names | None = option(None, "The column of texts, or two for pairs: a,b.", case.WITH_TEXT)
    feature_columns: Names | None = option(None, "The columns that the models read: a,b,c.", case.WITH_COLUMNS)
    labels: Names | None = option(
        None,
        "The classes' names, in the order of the teacher's outputs: a,b,c. "
        "A chat or NLI teacher chooses among them. "
        "For a tagger, what the numbers in the data stand for.",
        case.WITH_NAMES,
    )
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = option(
        None,
        "The side of the square that a plain module reads, or that a pipeline draws. Default: the images' own size.",
        case.WITH_IMAGE_MODULE,
        case.WITH_GUIDANCE,
    )
    query_prefix: str | None = option(None, "Goes before each query. Default: the model's own.", case.WITH_VECTORS)
    passage_prefix: str | None = option(None, "Goes before each passage. Default: the model's own.", case.WITH_VECTORS)
    prompt_column: str | None = option(None, "The column of prompts.", case.WITH_PROMPTS, case.WITH_GUIDANCE)
    instruction: str | None = option(
        None,
        "A text to put before each prompt, or what a chat model is to decide. For an NLI model, a hypothesis with {} "
        "for the label.",
        case.WITH_PROMPTS,
        case.WITH_PROMPTED,
    )
    max_new_tokens: Count | None = option(
        None,
        "The longest answer that is generated. Default: by the answers in the data, else 256.",
        case.WITH_GENERATION,
        case.WITH_API,
    )
    teacher_output: Literal["logits", "probabilities", "labels"] | None = option(
        None, "What a callable teacher returns. A plain module is taken to return logits.", case.WITH_OWN_CODE
    )
    teacher_id: str | None = option(
        None, "A name for a callable teacher, to cache it across runs. Change it when it changes.", case.WITH_CALLABLE
    )
    collate: Function | None = option(None, "Turns a list of rows into a plain module's input.", case.WITH_MODULE)
    read_logits: Function | None = option(None, "Takes the logits out of a plain module's output.", case.WITH_MODULE)
    max_length: Annotated[int, Field(ge=4)] | None = option(
        None,
        "Tokens kept of each row. Default: all that the model can read; to train a language model at most 1,024, "
        "or blocks of 512, or of 128 for a masked one.",
        case.WITH_TEXT,
    )


class ModelOptions(Options):
    model: Any = option(..., "A folder written by `tutee train`, or a hub name.")
    factory: Function | None = option(None, "package.module:function that builds a saved module of your own.")


class DecodingOptions(Options):
    sampling_temperature: Annotated[float, Field(ge=0)] | None = option(
        None, "The temperature at which answers are drawn. Default: 0, which is greedy; on-policy 1.", case.WITH_DRAWS
    )
    beams: Count | None = option(None, "Find each answer by beam search of this width.", case.WITH_TEACHER_ANSWERS)


class PredictOptions(ApiOptions, DecodingOptions, RunOptions, ModelOptions):
    keep_columns: Names | None = option(None, "Columns to copy into each line, such as an id: a,b.")
    fallback: Any = option(
        None, "A teacher that answers the rows on which the model is least confident.", case.WITH_CLASSES
    )
    threshold: Share | None = option(
        None,
        "The confidence below which --fallback answers. Default: the one in the model's report.",
        case.WITH_CLASSES,
    )


class ScoringOptions(ApiOptions, RunOptions):
    label_column: str | None = option(
        None, "The column of labels. A row with an empty label is unlabelled.", case.WITH_LABELS
    )
    completion_column: str | None = option(None, "The column of answers to the prompts.", case.WITH_PROMPTS)
    generations: Annotated[int, Field(ge=0)] | None = option(
        None,
        "The evaluation rows that each model answers for the report. Default: 32, or all if --metric scores answers. "
        "For a diffusion model its samples: 512, or 64 if they are large.",
        case.WITH_GENERATION,
        case.WITH_DIFFUSION,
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
            "diffusion",
        ]
        | None
    ) = option(None, "Only where the teacher and the data do not settle it.")
    multi_label: bool | None = option(
        None, "A row can have several classes. Default: as the teacher says.", case.WITH_CLASSES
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


class ExportOptions(RunOptions, ModelOptions):
    data: Any = option(
        None, "The rows on which the file is checked. Default: those of the model's run, or for GGUF some prompts."
    )
    format: Literal["onnx", "gguf"] | None = option(
        None, "The kind of file. Default: gguf for a language model, else onnx."
    )
    out: ExpandedPath = option(..., "The file to write.")
    int8: bool = option(False, "Store and multiply weights as 8-bit integers.")
    min_agreement: Share | None = option(
        None,
        "The least agreement with the model at which the file is kept. Default: 0.999, or 0.97 with --int8; for GGUF "
        "0.98 and 0.9.",
    )
    overwrite: bool = option(False, "Replace an earlier export at --out.")
