"""`tutee predict` and `tutee evaluate` for language models."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from tutee import options as case
from tutee import progress
from tutee.data.dialogues import Dialogue
from tutee.errors import TuteeError, counted
from tutee.models.dialect import Dialect
from tutee.models.generation import Decoding, generate, room_for
from tutee.models.hardware import Arithmetic, cast
from tutee.models.language import LanguageModel
from tutee.options import MASKED, EvaluateOptions, PredictOptions
from tutee.report import Report
from tutee.workflows.language.measure import measure
from tutee.workflows.language.scene import USUAL_NEW_TOKENS, LanguageScene, text_reader
from tutee.workflows.opening import Named
from tutee.workflows.prompting import open_model

Given = TypeVar("Given", PredictOptions, EvaluateOptions)


def _as_trained(options: Given, recipe: Mapping[str, Any]) -> Given:
    """Prompts are written, and answers bounded, as in the model's run."""
    kinds = {"instruction": str, "max_new_tokens": int}
    return options.replace(
        **{n: kind(recipe[n]) for n, kind in kinds.items() if n in recipe and getattr(options, n) is None}
    )


def _ready(model: LanguageModel, precision: str) -> LanguageModel:
    model.arithmetic = Arithmetic.choose(model.device, precision, model.model.num_parameters())
    if model.arithmetic.precision == "fp32":
        cast(model.parameters(), torch.float32)
    return model


def predict(options: PredictOptions, kind: str, named: Named, recipe: Mapping[str, Any]) -> list[dict[str, Any]]:
    if kind == MASKED:
        raise TuteeError(
            f"{named.name} is a masked model, which writes no answers. Fine-tune it, or use `tutee evaluate`."
        )
    generating = {case.WITH_PROMPTS, case.WITH_GENERATION, case.WITH_DRAWS, case.WITH_TEACHER_ANSWERS}
    options.refuse_idle({case.WITH_LANGUAGE, case.WITH_TEXT, *generating})
    options = _as_trained(options, recipe)
    rows = [row for row in text_reader(options, [kind], True).read(options.data, "data") if isinstance(row, Dialogue)]
    model = _ready(open_model(named, kind, options), options.teacher_precision)
    dialect = Dialect(model)
    dialect.limit = min(dialect.limit, options.max_length or dialect.limit)
    asked = [index for index, row in enumerate(rows) if row.turns]
    # A model that knows no chat continues a text.
    continues = kind == case.CAUSAL and not model.tokenizer.chat_template
    prompts = [
        dialect.bare(rows[i].prompt) if continues else dialect.prompt(rows[i].prompt, rows[i].place) for i in asked
    ]
    decoding = Decoding(
        options.max_new_tokens or USUAL_NEW_TOKENS, options.sampling_temperature or 0.0, options.beams or 1
    )
    completions, cut_off = [{"completion": ""} for _ in rows], 0
    with progress.bar(f"Running {model.name}", len(asked)) as advance:
        for answer in generate(model, dialect, prompts, decoding, seeds=[(index,) for index in asked]):
            completions[asked[answer.row]] = {"completion": dialect.answer_text(answer.ids)}
            cut_off += not dialect.ended(answer.ids)
            advance(1)
    shortened = sum(len(room_for(dialect, prompt, decoding.max_new_tokens)[0]) < len(prompt) for prompt in prompts)
    for count, noun, what in (
        (len(rows) - len(asked), "row", "had no prompt and got no answer"),
        (shortened, "prompt", f"had to be cut to fit {dialect.limit:,} tokens"),
        (cut_off, "answer", f"did not end within --max-new-tokens {decoding.max_new_tokens}"),
    ):
        if count:
            progress.say(f"{counted(count, noun)} {what}.")
    return completions


def evaluate(
    options: EvaluateOptions,
    kind: str,
    named: Named,
    teacher: Named | None,
    recipe: Mapping[str, Any],
    began: float,
    ledger: Path | None,
) -> Report:
    scene = LanguageScene(_as_trained(options, recipe), kind, teacher, named, {"data": options.data}, ledger=ledger)
    options.refuse_idle(scene.cases)
    scene.open()
    assert scene.student
    rows = scene.corpus.roles["data"]
    scene.refuse_unscorable(rows)
    if scene.teacher:
        scene.teacher.stores = kind != MASKED
        scene.settle_teacher(options.teacher_precision, rows)
    elif scene.remote:
        rows = np.sort(scene.remote.buy(scene.corpus, np.argsort(scene.corpus.identities, kind="stable")))
        scene.account.refuse_too_few(evaluation=rows)
    elif not scene.corpus.sizes[:, 1].any():
        raise TuteeError("No row has an answer to score. Give a column of answers, or a --teacher to compare with.")
    metric = options.metric or scene.usual_metric
    figures = measure(
        scene, rows, {"student": _ready(scene.student, options.teacher_precision)}, str(metric), options.generations
    )
    seconds = {
        "teacher": asked.seconds if (asked := scene.teacher or scene.remote) else 0.0,
        "train": 0.0,
        "total": time.perf_counter() - began,
    }
    sizes = {"train": 0, "labelled": 0, **figures["rows"]}
    return Report.with_verdict(figures | {"teacher_weight": None, "rows": sizes, "seconds": seconds})
