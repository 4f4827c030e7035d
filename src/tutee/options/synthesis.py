"""The options of `synthesize`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tutee.options import names as case
from tutee.options.base import Count, ExpandedPath, Function, as_list, option
from tutee.options.running import ApiOptions, DeviceOptions

Style = Literal["textbook", "code", "maths"]
Filter = Literal["refused", "cut-off", "malformed", "repetition", "duplicate", "near-duplicate"]


class SynthesisOptions(ApiOptions, DeviceOptions):
    teacher: Any = option(
        None,
        "The model that writes: a hub name, a folder, openai:MODEL or anthropic:MODEL. "
        "Without one, the rows of --data are only filtered.",
    )
    out: ExpandedPath | None = option(None, "The JSONL file to write. Rejected rows go beside it.")
    overwrite: bool = option(False, "Replace an earlier result at --out.")
    data: Any = option(None, "Prompts to answer, in any form that `train` reads.")
    prompt_column: str | None = option(None, "The column of prompts.", case.WITH_DATA)
    completion_column: str | None = option(None, "The column of the data's own answers.", case.WITH_DATA)
    instruction: str | None = option(None, "A text to put before each prompt.", case.WITH_DATA)
    seed_tasks: Any = option(None, "Tasks from which the teacher invents more, and answers those (Self-Instruct).")
    topics: Any = option(None, "A file with a topic on each line, on which the teacher writes texts for pre-training.")
    styles: Annotated[list[Style] | None, BeforeValidator(as_list), Field(min_length=1)] = option(
        None, "What is written on the topics: textbook, code, maths, or several. Default: textbook.", case.WITH_TOPICS
    )
    count: Count | None = option(None, "The rows to keep. Default: one for each prompt of --data.")
    principles: Any = option(
        None, "A file with a principle on each line. The student drafts; the teacher criticises and revises by them."
    )
    student: Any = option(None, "The model that drafts.", case.WITH_PRINCIPLES)
    max_new_tokens: Count | None = option(
        None, "The longest answer. Default: 512, or 1,024 on topics.", case.WITH_TEACHER
    )
    sampling_temperature: Annotated[float, Field(ge=0, le=2)] | None = option(
        None,
        "The temperature of all draws. Default: 0 for answers, 0.9 for new tasks, 0.7 on topics.",
        case.WITH_TEACHER,
    )
    judge: Any = option(None, "A chat model that scores each row from 1 to 5. It may be the teacher.")
    min_score: Annotated[float, Field(ge=1, le=5)] = option(3.0, "The lowest score that is kept.", case.WITH_JUDGE)
    checker: Function | None = option(None, "package.module:function that takes a row and returns whether to keep it.")
    eval_data: Any = option(None, "Evaluation rows. What shares ten words in a row with one of them is rejected.")
    skip_filters: Annotated[list[Filter], BeforeValidator(as_list)] = option(
        [], "Filters to turn off: refused, cut-off, malformed, repetition, duplicate, near-duplicate."
    )
    dry_run: bool | None = option(None, "Estimate requests and tokens, and ask nothing.", case.WITH_API)
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(0, "Seeds the prompts. Another seed draws new answers.")
