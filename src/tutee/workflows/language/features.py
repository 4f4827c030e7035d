"""Inner layers of language models, matched on the student's own tokens."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from tutee import progress
from tutee.data.examples import Example
from tutee.errors import TuteeError
from tutee.models.language import LanguageModel
from tutee.models.taps import Outline
from tutee.objectives.features import Tutor
from tutee.objectives.pairing import pair_layers
from tutee.objectives.token_targets import Batch
from tutee.options import TrainOptions
from tutee.workflows.language.scene import LanguageScene


def mask_of(model: LanguageModel, batch: Batch) -> Tensor:
    return model.padded([pair.student.ids for pair in batch.pairs])[1]


def tutor_of(
    scene: LanguageScene, student: LanguageModel, sample: Sequence[Example], options: TrainOptions
) -> Tutor | None:
    """If the options ask for features. The student's batches are then padded, so that each row has a line."""
    if not options.features:
        return None
    assert scene.teacher
    columns, teacher = scene.corpus.bridge.columns, scene.teacher.model
    if columns is None or (columns != np.arange(len(columns))).any() or student.kind != teacher.kind:
        raise TuteeError("--features needs language models of one kind and one tokenizer. Leave it out.")
    student.packs = False
    outlines = [Outline(model.model, partial(model.read, sample, None)) for model in (student, teacher)]
    pairs = pair_layers(options.features, outlines[0], outlines[1], text=True, aligned=True)
    progress.say(f"Matching layers: {', '.join(map(str, pairs))}")

    def reading(batch: Batch) -> tuple[Callable[[], Any], Tensor]:
        def call() -> None:
            with teacher.arithmetic.active():
                teacher.read([pair.student for pair in batch.pairs], None)

        return call, mask_of(teacher, batch)

    return Tutor(teacher.model, pairs, reading, aligned=True, same_space=options.student is None, outlines=outlines)
