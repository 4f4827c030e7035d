"""What every verb starts with for an encoder: the rows read, the models opened, and the teacher's outputs."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tutee.errors import TuteeError, choice_hint
from tutee.models.hardware import choose_device
from tutee.options import IMAGE_VECTORS, REGRESSION, TAGGING, TEXT_VECTORS, RunOptions
from tutee.tasks.network import Network
from tutee.teachers.ensemble import CachedTeacher
from tutee.workflows.encoders.entities import Entities
from tutee.workflows.encoders.job import Job
from tutee.workflows.encoders.scores import Scores
from tutee.workflows.encoders.vectors import ImageVectors, TextVectors
from tutee.workflows.opening import Named
from tutee.workflows.truncation import note_truncated

JOBS: dict[str, type[Job]] = {
    TAGGING: Entities,
    REGRESSION: Scores,
    TEXT_VECTORS: TextVectors,
    IMAGE_VECTORS: ImageVectors,
}


class EncoderScene:
    def __init__(
        self,
        options: RunOptions,
        task: str,
        data: Mapping[str, Any],
        cases: set[str],
        *,
        model: Named | None = None,
        teacher: Named | None = None,
        recipe: Mapping[str, Any] | None = None,
    ) -> None:
        """`model` is a trained one to run. `cases` are the kinds of option that the verb adds to the job's."""
        self.options, self.task, self.device = options, task, choose_device(options.device)
        kind, metric = JOBS[task], getattr(options, "metric", None)
        self.cases = cases | kind.cases
        options.refuse_idle(self.cases)
        if metric is not None and metric not in kind.metrics:
            hint = choice_hint(metric, kind.metrics)
            raise TuteeError(f"--metric {getattr(metric, '__name__', metric)} does not score {task}. {hint}")
        self.job = kind(options, data, recipe or {})
        self.model: Any = model and model.pretrained(task, options, self.device)
        self.teacher: Any = teacher and teacher.pretrained(task, options, self.device)
        self.job.settle(self.model or self.teacher)
        self.cached: CachedTeacher | None = None
        self.teacher_seconds = 0.0

    def ask(self, inputs: Any, keys: np.ndarray) -> np.ndarray:
        options, job, began = self.options, self.job, time.perf_counter()
        where, precision = options.cache_folder(), options.teacher_precision
        self.cached = self.cached or CachedTeacher(self.teacher, where, precision, job.inputs, job.keys)
        outputs = self.cached.logits(inputs, keys)
        self.teacher_seconds += time.perf_counter() - began
        return outputs

    def teacher_outputs(self, rows: np.ndarray) -> np.ndarray:
        """A line for every answer, filled in for these rows."""
        job = self.job
        found = self.ask(job.inputs.take(rows), job.keys[rows])
        outputs = np.zeros((len(job.labels), found.shape[1]), np.float32)
        outputs[job.answers_of(rows)] = found
        return outputs

    def count_truncated(self, *models: Network) -> int:
        return note_truncated(models, self.job.inputs, self.job.place, self.job.notes)
