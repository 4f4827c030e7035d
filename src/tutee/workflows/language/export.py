"""A language model as GGUF. The file's weights are read back, and must choose the tokens that the model does."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from tutee import options as case
from tutee import progress
from tutee.data.dialogues import Dialogue
from tutee.errors import TuteeError
from tutee.losses.fused import map_logits
from tutee.models import gguf
from tutee.models.dialect import Dialect
from tutee.models.generation import Decoding, generate, room_for
from tutee.models.hardware import cast
from tutee.options import ExportOptions
from tutee.teachers.chat import said
from tutee.workflows.language.scene import text_reader
from tutee.workflows.opening import Named
from tutee.workflows.prompting import open_model

PROMPTS = [
    *(f"Explain {what}." for what in ("why ice floats", "what a prime number is", "how to boil an egg", "inflation")),
    *(f"Write {what}." for what in ("a short poem", "a function that sorts a list", "a note of thanks", "a riddle")),
]
CHECKED_PROMPTS, CHECKED_TOKENS = 16, 32
LEAST_AGREEMENT = {False: 0.98, True: 0.9}


def write_checked(named: Named, recipe: Mapping[str, Any], options: ExportOptions, path: Path) -> dict[str, Any]:
    options.refuse_idle({case.WITH_LANGUAGE, case.WITH_TEXT, case.WITH_PROMPTS})
    options = options.replace(instruction=options.instruction or recipe.get("instruction"))
    prompts: list[Any] = list(map(said, PROMPTS))
    if options.data is not None:
        rows = text_reader(options, [case.CAUSAL], True).read(options.data, "data")
        prompts = list(islice((row.prompt for row in rows if isinstance(row, Dialogue) and row.turns), CHECKED_PROMPTS))
    model = open_model(named, case.CAUSAL, options)
    size = sum(weight.nbytes for weight in model.parameters())
    cast(model.parameters(), torch.float32)
    progress.say("Exporting.")
    gguf.write(model, path, options.int8)
    dialect = Dialect(model)
    read = [room_for(dialect, dialect.prompt(turns, "A prompt"), CHECKED_TOKENS)[0] for turns in prompts]
    answers = generate(model, dialect, read, Decoding(CHECKED_TOKENS, stops=False))
    examples = [dialect.example([read[answer.row]], [answer.ids]) for answer in answers]
    gguf.read_back(model, path)
    with torch.no_grad(), model.arithmetic.active():
        chosen = map_logits(
            lambda logits, *_: logits.nan_to_num(-torch.inf).argmax(-1), (model(examples).states, model.head)
        )
    expected = torch.tensor([token for example in examples for token in example.labels])
    agreement = float((chosen.cpu() == expected).float().mean())
    least = LEAST_AGREEMENT[options.int8] if options.min_agreement is None else options.min_agreement
    if agreement < least:
        remedy = "Leave --int8 out, or lower" if options.int8 else "Lower"
        raise TuteeError(
            f"The exported weights choose {agreement:.1%} of the model's {len(expected):,} tokens, where {least:.1%} "
            f"is needed, so the file was not written. {remedy} --min-agreement."
        )
    sizes = {"torch": size, "gguf": path.stat().st_size}
    return {
        "rows": len(examples),
        "tokens": len(expected),
        "measure": "same token",
        "agreement": agreement,
        "bytes": sizes,
    }
