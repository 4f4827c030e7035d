"""From options to the stages of a progressive distillation."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tutee import options as case
from tutee import processes, progress
from tutee.data.batching import Stream
from tutee.data.inputs import content_hash
from tutee.engine.fit import History, fit
from tutee.engine.optimizers import Recipe
from tutee.errors import NotFiniteError, TuteeError
from tutee.models.denoiser import Condition, Denoiser
from tutee.models.fingerprint import fingerprint
from tutee.models.hardware import Arithmetic, sent
from tutee.objectives.progressive import Progressive, noise
from tutee.options import TrainOptions
from tutee.tasks.diffusion import PixelPipeline, PlainDenoiser
from tutee.tasks.latent import LatentPipeline
from tutee.tasks.network import IMAGE_REUSE
from tutee.teachers.diffusion import SampleCache, survives_rounding
from tutee.workflows.diffusion import material
from tutee.workflows.diffusion.opening import open_diffusion
from tutee.workflows.opening import Named

UNUSED = ("student", "unlabelled", "validation_data", "validation_share", "group_column", "allow_duplicates")
UNUSED_TOO = ("features", "teacher_weight", "metric", "control")
SAMPLING_STEPS, LEAST_TEACHER_STEPS, STAGE_STEPS = 4, 50, 1000
CONVERSION_STEPS, CONVERSION_RATE = 3, 5
"""How much longer the stage is in which a student of an ε teacher learns v, and how much higher its rate."""
STEP_VALUES, MOST_SAMPLES, VISITS_A_SAMPLE = 1 << 17, 4096, 16


class Stage(NamedTuple):
    steps: int
    student: Denoiser
    history: History


class DiffusionPlan:
    def __init__(self, options: TrainOptions, teacher: Named) -> None:
        options.refuse_changed((*UNUSED, *UNUSED_TOO), "for a diffusion model, whose student starts as the teacher")
        self.asked = self.options = options
        self.sampling_steps = options.sampling_steps or SAMPLING_STEPS
        self.model = model = open_diffusion(teacher, options)
        self.teacher_steps = self._teacher_steps()
        model.schedule.grid(self.teacher_steps)
        self.material = material.read(model, options)
        for note in self.material.notes:
            progress.say(note)
        holds = {
            case.WITH_GUIDANCE: isinstance(model, LatentPipeline),
            case.WITH_OWN_SAMPLES: not self.material.samples,
        }
        holds |= dict.fromkeys(
            (case.WITH_NAMES, case.WITH_LABELS), isinstance(model, PixelPipeline) and bool(model.classes)
        )
        self.cases = {case.WITH_DIFFUSION, *case.holding(holds)}
        options.refuse_idle(self.cases)
        self.fingerprint = processes.once(fingerprint)(
            model.network, model.schedule.prediction, model.guidance, model.schedule.clip, model.shape
        )
        self.identity: dict[str, str | None] = {
            "other data": fingerprint(self.material.digest),
            "another teacher": fingerprint(self.fingerprint, model.schedule.betas),
        }

    def _teacher_steps(self) -> int:
        """A student of Tutee's goes on from the steps that it has."""
        own = self.model.sampling.get("num_inference_steps")
        usual = self.sampling_steps << max(1, math.ceil(math.log2(LEAST_TEACHER_STEPS / self.sampling_steps)))
        steps = self.options.teacher_steps or int(own or usual)
        times, rest = divmod(steps, self.sampling_steps)
        if rest or times < 2 or times.bit_count() != 1:
            raise TuteeError(
                f"Halving {steps} steps does not lead to {self.sampling_steps}. "
                f"Give other --sampling-steps, or --teacher-steps {2 * self.sampling_steps} or "
                f"{4 * self.sampling_steps}."
            )
        return steps

    def settle(self, earlier: dict[str, Any]) -> None:
        options, model = self.options.replace(**earlier), self.model
        parameters = sum(weight.numel() for weight in model.network.parameters())
        self.size = parameters * (IMAGE_REUSE if len(model.shape) > 1 else 1)
        fitting = 2 ** int(math.log2(max(1, STEP_VALUES // math.prod(model.shape))))
        batch_size = options.batch_size or int(np.clip(fitting, 8, 64 if len(model.shape) > 1 else 256))
        rows = len(self.material.subjects) if self.material.samples else options.teacher_samples or MOST_SAMPLES
        steps = math.ceil(options.epochs * rows / batch_size) if options.epochs else options.steps or STAGE_STEPS
        usual = max(steps * batch_size // VISITS_A_SAMPLE, min(len(self.material.subjects), steps * batch_size))
        own = rows if options.epochs or options.teacher_samples else int(np.clip(usual, batch_size, MOST_SAMPLES))
        if not self.material.samples and own < len(self.material.subjects):
            self.material.notes.append(
                f"The teacher draws {own:,} of {len(self.material.subjects):,} prompts or classes. See "
                f"--teacher-samples."
            )
            progress.say(self.material.notes[-1])
        arithmetic = Arithmetic.choose(model.device, options.teacher_precision, self.size)
        self.teacher = Denoiser(
            model.network.requires_grad_(False),
            model.call,
            model.schedule.prediction,
            arithmetic,
            model.guidance,
            model.schedule.clip,
        )
        z, condition = noise(model.shape, [[0], [1]]).to(model.device), model.condition(self.material.subjects[[0, -1]])
        if not self.teacher.sample(z, model.schedule.grid(1), condition).isfinite().all():
            raise NotFiniteError(f"{model.name} gives NaN or infinity. Check its weights and its scheduler.")
        if (
            options.teacher_precision == "auto"
            and arithmetic.precision == "bf16"
            and not survives_rounding(self.teacher, model.schedule.grid(1), z, condition)
        ):
            self.teacher = replace(self.teacher, arithmetic=replace(arithmetic, precision="fp32"))
        self.cache = SampleCache(self.teacher, model.name, self.fingerprint, options.cache_folder())
        self.options = options.replace(
            task=case.DIFFUSION,
            sampling_steps=self.sampling_steps,
            teacher_steps=self.teacher_steps,
            guidance_scale=getattr(model, "scale", None),
            teacher_samples=None if self.material.samples else own,
            epochs=None,
            steps=steps,
            batch_size=min(batch_size, rows if self.material.samples else own),
            learning_rate=options.learning_rate or float(f"{min(2e-3, 1e-3 * (parameters / 5e5) ** -0.5):.2g}"),
            optimizer=options.optimizer or "adamw",
            warmup=options.usual_warmup(),
            precision=Arithmetic.for_training(model.device, options.precision, self.size).precision,
            teacher_precision=self.teacher.arithmetic.precision,
            device=str(model.device),
        )

    def teacher_samples(self, steps: int, z: Tensor, subjects: np.ndarray) -> Tensor:
        model = self.model
        # A plain denoiser's subject is only a row's number, and a prompt means what the text encoders make of it.
        named = isinstance(model, PlainDenoiser | LatentPipeline)
        marks = [content_hash(list(model.condition(own))) for own in subjects[:, None]] if named else subjects.tolist()
        return self.cache.samples(model.schedule.grid(steps), z, marks, lambda rows: model.condition(subjects[rows]))

    def stages(self, work: Path | None) -> Iterator[Stage]:
        """Each student is the next stage's teacher and its start."""
        model, options, own = self.model, self.options, self.material
        assert options.batch_size
        if own.samples is None:
            assert options.teacher_samples
            own.subjects = np.resize(own.subjects, options.teacher_samples)
            z = noise(model.shape, [(1, row) for row in range(len(own.subjects))])
            drawn = self.teacher_samples(self.teacher_steps, z, own.subjects)
            own.samples = lambda rows: sent(drawn[rows], model.device)
        samples, arithmetic = own.samples, Arithmetic.choose(model.device, options.precision, self.size)

        def rows(numbers: np.ndarray) -> tuple[Tensor, Condition]:
            return samples(numbers), model.condition(own.subjects[numbers])

        teacher, steps = self.teacher, self.teacher_steps // 2
        while steps >= self.sampling_steps:
            network = model.marked(copy.deepcopy(teacher.network).requires_grad_(), steps)
            student, recipe = (
                Denoiser(network, model.call, model.schedule.student_prediction, arithmetic),
                Recipe.of(options),
            )
            if teacher.prediction != student.prediction:  # its output must become another thing altogether
                recipe = replace(
                    recipe, steps=CONVERSION_STEPS * recipe.steps, learning_rate=CONVERSION_RATE * recipe.learning_rate
                )
            grids = model.schedule.grid(steps), model.schedule.grid(2 * steps)
            stream = Stream(np.arange(len(own.subjects)), options.batch_size, (options.seed, steps))
            history = fit(
                Progressive(student, teacher, grids, rows, stream).limit(options.micro_batch_size),
                recipe,
                arithmetic,
                checkpoint_path=work and work / f"stage-{steps}.pt",
                checkpoint_seconds=options.checkpoint_seconds,
                label=f"From {2 * steps} steps to {steps}",
            )
            yield Stage(steps, student, history)
            teacher, steps = replace(student, arithmetic=self.teacher.arithmetic), steps // 2
