"""Samplers side by side, from the same noise: how near the teacher's samples, how like the data, and how fast."""

import base64
import math
from dataclasses import replace
from functools import partial
from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.nn import functional

from tutee.data.images import Images, Picture
from tutee.errors import TuteeError
from tutee.metrics import frechet_distance
from tutee.models.latency import median_ms
from tutee.models.predictor import all_outputs
from tutee.objectives.progressive import noise
from tutee.options import DIFFUSION, IMAGE_VECTORS
from tutee.tallies import Tally, difference, ratio
from tutee.teachers.diffusion import draw
from tutee.workflows.diffusion.planning import DiffusionPlan, Stage
from tutee.workflows.opening import Named

SAMPLES, LARGE_SAMPLES, LARGE_FROM = 512, 64, 3 * 64 * 64
MEASURED_STEPS, POOLED_SIDE, SHOWN, SHOWN_SIDE = 8, 16, 12, 128


def _pictures(images: Tensor) -> list[Image.Image]:
    values = (images * 255).round().byte().movedim(1, -1).numpy()
    return [Image.fromarray(own[..., 0] if own.shape[-1] == 1 else own) for own in values]


def _strip(images: Tensor) -> str:
    """The first few in a row, as a PNG file in base64."""
    pictures = _pictures(images[:SHOWN])
    for picture in pictures:
        picture.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
    Image.fromarray(np.hstack(list(map(np.asarray, pictures)))).save(file := BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


class Comparison:
    """Making one checks the options that it needs, and draws nothing."""

    def __init__(self, plan: DiffusionPlan) -> None:
        self.plan, self.model, options = plan, plan.model, plan.options
        count = options.generations or (SAMPLES if math.prod(plan.model.shape) <= LARGE_FROM else LARGE_SAMPLES)
        self.subjects = np.resize(plan.material.eval_subjects, max(2, count))
        self.noise = noise(plan.model.shape, [(0, row) for row in range(len(self.subjects))])
        self.extractor = None
        if options.feature_extractor is not None:
            if not plan.model.draws:
                raise TuteeError("--feature-extractor reads images, and these samples are none. Leave it out.")
            named = Named.of(options.feature_extractor, "feature_extractor")
            self.extractor = named.pretrained(IMAGE_VECTORS, options, plan.model.device)
        self.stages: list[dict[str, Any]] = []
        self._full: Tensor | None = None

    def _features(self, samples: Tensor) -> np.ndarray:
        if self.extractor:
            pictures = [Picture(image, "A sample") for image in _pictures(samples)]
            for picture in pictures:
                picture.decoded = picture.decode()
            return all_outputs(self.extractor, Images.of(pictures))
        small = self.model.draws and min(samples.shape[2:]) > POOLED_SIDE
        return (functional.adaptive_avg_pool2d(samples, POOLED_SIDE) if small else samples).flatten(1).numpy()

    def _teacher(self, steps: int) -> Tensor:
        return self.model.decoded(self.plan.teacher_samples(steps, self.noise, self.subjects))

    def _figures(self, samples: Tensor) -> tuple[dict[str, Any], Tally]:
        if self._full is None:
            self._full, real = self._teacher(self.plan.teacher_steps), self.plan.material.reference
            self._reference = self._features(self._full if real is None else self.model.decoded(real))
        apart = ratio((samples - self._full).flatten(1).square().mean(1).sqrt().numpy(), [1] * len(samples))
        figures = {
            "score": apart.score,
            "interval": apart.interval(),
            "frechet": frechet_distance(self._features(samples), self._reference),
        }
        return figures | {"picture": _strip(samples) if self.model.draws else None}, apart

    def note(self, stage: Stage) -> None:
        """Stages of many steps differ little from the teacher, and are slow to draw."""
        figures: dict[str, Any] = {
            "steps": stage.steps,
            "loss": stage.history.losses[-1]["loss"],
            "student": None,
            "control": None,
        }
        if stage.steps <= max(MEASURED_STEPS, self.plan.sampling_steps):
            drawn = draw(
                stage.student,
                self.model.schedule.grid(stage.steps),
                self.noise,
                lambda rows: self.model.condition(self.subjects[rows]),
            )
            figures["student"], own = self._figures(self.model.decoded(drawn))
            figures["control"], plain = self._figures(self._teacher(stage.steps))
            self._gain = difference(own, plain)
        self.stages.append(figures)

    def _milliseconds(self, last: Stage) -> list[float]:
        """One step of each, in one precision. All of a sampler's steps cost the same."""
        model, z = self.model, self.noise[:1].to(self.model.device)
        pair = [replace(own, arithmetic=last.student.arithmetic) for own in (self.plan.teacher, last.student)]
        condition, grid = model.condition(self.subjects[:1]), model.schedule.grid(1)
        return median_ms([partial(lambda own: own.sample(z, grid, condition).cpu(), own) for own in pair], min_rounds=3)

    def report(self, last: Stage) -> dict[str, Any]:
        plan, model, final = self.plan, self.model, self.stages[-1]
        slow, fast = self._milliseconds(last)
        parameters = sum(weight.numel() for weight in model.network.parameters())
        samplers = {
            "teacher": (self._figures(self._teacher(plan.teacher_steps))[0], plan.teacher_steps, slow),
            "student": (final["student"], last.steps, fast),
            "control": (final["control"], last.steps, slow),
        }
        pooled = (
            f"pixels, averaged to at most {POOLED_SIDE} by {POOLED_SIDE}" if model.draws else "the samples' own values"
        )
        real = plan.material.reference
        return {
            "task": DIFFUSION,
            "metric": "distance",
            "reference": "teacher" if real is None else "data",
            "feature_extractor": self.extractor.name if self.extractor else pooled,
            "models": {
                role: {
                    "name": model.name,
                    **figures,
                    "steps": steps,
                    "parameters": parameters,
                    "latency_ms": steps * ms,
                }
                for role, (figures, steps, ms) in samplers.items()
            },
            "differences": {"distilled_minus_control": self._gain},
            "stages": self.stages,
            "prompts": self.subjects[:SHOWN].tolist() if self.subjects.dtype == object else [],
            "guidance": model.guidance,
            "delivered": "student",
            "teacher_weight": 1.0,
            "training": {"student": last.history.figures()},
            "rows": {
                "train": len(plan.material.subjects),
                "labelled": 0,
                "eval": len(self.noise),
                "compared": len(self._reference),
                "skipped": plan.material.skipped,
            },
            "teacher_rows_computed": plan.cache.computed,
            "device": str(model.device),
            "notes": plan.material.notes,
        }
