"""`--features` for any two networks: the layers paired by a dry run, and the teacher kept alive to be read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tutee import progress
from tutee.data.inputs import Inputs
from tutee.errors import TuteeError
from tutee.models.hardware import in_bf16
from tutee.models.predictor import Predictor
from tutee.models.taps import Outline
from tutee.objectives.features import Tutor
from tutee.objectives.pairing import pair_layers
from tutee.objectives.soft_targets import Batch
from tutee.options import WITH_FEATURES, TrainOptions
from tutee.tasks.network import Network
from tutee.tasks.text import TextNetwork
from tutee.tasks.tokens import Tokens


def feature_cases(options: TrainOptions) -> set[str]:
    if options.features and options.teacher_weight == 0:
        raise TuteeError("--features learns from the teacher. Raise --teacher-weight above 0.")
    return {WITH_FEATURES} if options.features else set()


def tutor_of(
    teacher: Predictor, student: Network, inputs: Inputs, options: TrainOptions, quiet: bool = False
) -> Tutor | None:
    """The layers to match, if the options ask for any. The student then takes the plain path, on which they run."""
    if not options.features:
        return None
    if not isinstance(teacher, Network):
        raise TuteeError(f"--features reads the teacher's layers, and {teacher.name} is not a torch model.")
    live = teacher.with_model(teacher.model).eval()
    student.plain = live.plain = True
    own, theirs, rows = student.encode(inputs), live.encode(inputs), np.arange(min(3, len(inputs)))
    text = isinstance(student, TextNetwork) or student.mask(own.take(rows)) is not None
    tokens = [getattr(encoded, "windows", encoded) for encoded in (own, theirs)]
    ids = [encoded.ids if isinstance(encoded, Tokens) else () for encoded in tokens]
    aligned = bool(np.array_equal(ids[0], ids[1]))
    outlines = (
        Outline(student.model, lambda: student.eval()(own.take(rows))),
        Outline(live.model, lambda: live(theirs.take(rows))),
    )
    pairs = pair_layers(options.features, *outlines, text, aligned)
    with progress.silenced(quiet):
        progress.say(f"Matching layers: {', '.join(map(str, pairs))}")

    if options.precision == "bf16":
        live = live.with_model(in_bf16(live.model))

    def reading(batch: Batch) -> tuple[Callable[[], Any], Any]:
        read = theirs.take(batch.rows)
        return partial(live, read), live.mask(read)

    return Tutor(live.model, pairs, reading, aligned, bool(options.kept_layers), outlines)
