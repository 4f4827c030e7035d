"""The trainings of one run of language models: the student's, and the control's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tutee import processes, progress
from tutee.data.batching import Stream
from tutee.data.examples import Pair, tokens
from tutee.engine.fit import History, Judgement, Validation, fit
from tutee.engine.objective import Objective
from tutee.engine.optimizers import Recipe
from tutee.errors import NotFiniteError, TuteeError
from tutee.models import hub
from tutee.models.blocks import seeded
from tutee.models.generation import Guide, generate
from tutee.models.language import LanguageModel
from tutee.models.memory import release_memory, reusing_memory
from tutee.objectives.features import Tutor, WithFeatures
from tutee.objectives.on_policy import TEACHER_SHARE, Drawn, OnPolicy, Rollouts
from tutee.objectives.token_targets import Mix, TokenTargets
from tutee.options import TrainOptions
from tutee.students import lora
from tutee.teachers.language import LanguageTeacher
from tutee.workflows.language.features import mask_of
from tutee.workflows.language.scene import LanguageScene
from tutee.workflows.language.student import make_trainable


class Rows(NamedTuple):
    train: np.ndarray
    validation: np.ndarray


class Trained(NamedTuple):
    model: LanguageModel
    history: History
    adapters: Any
    """peft's wrapper, where the adapters are to be saved alone."""


@dataclass(frozen=True)
class Lesson:
    options: TrainOptions
    scene: LanguageScene
    teacher: LanguageTeacher
    untrained: list[LanguageModel]
    """One for each training that is still to come."""
    mix: Mix
    taught: Rows
    """The rows with the answers that the student learns, be they the data's or the teacher's."""
    own: Rows
    """The rows with the data's answers."""
    prompts: Rows
    tutor: Tutor | None

    def train_student(self, checkpoint: Path | None) -> Trained:
        return self._train(self.mix, self.taught, bool(self.options.on_policy), checkpoint, "Training")

    def train_control(self, checkpoint: Path | None) -> Trained:
        """The same start, steps and rates, on the data's own answers and without the teacher."""
        return self._train(Mix(0.0), self.own, False, checkpoint, "Training the control")

    def _stream(self, rows: np.ndarray, kind: int) -> Stream:
        return Stream(rows, min(len(rows), self.options.batch_size or 1), (self.options.seed, kind))

    def _train(self, mix: Mix, rows: Rows, on_policy: bool, checkpoint: Path | None, label: str) -> Trained:
        options, corpus, student = self.options, self.scene.corpus, self.untrained.pop(0)
        assert options.steps and options.batch_size and options.checkpoint_seconds is not None
        longest = min(student.pass_tokens, options.batch_size * corpus.max_length)
        wrapper = make_trainable(student, options, max(longest, corpus.max_length))
        if student.recompute and options.recompute is None:
            progress.say("Memory is short, so activations are computed again in the backward pass.")
        stream = self._stream(rows.train, 0)

        def pairs_at(step: int) -> list[Pair]:
            return corpus.pairs(stream.at(step), (options.seed, step + 1))

        settings = (student, self.teacher, mix, pairs_at, options.micro_batch_size)
        objective = OnPolicy(self._rollouts(student), *settings) if on_policy else TokenTargets(*settings)
        watched = self.prompts.validation if on_policy else rows.validation
        # A validation row costs a third of a training row, and more if it is generated. This spends about 4%.
        affordable = options.steps * options.batch_size // ((25 if on_policy else 8) * max(1, len(watched)))
        judge = partial(self._judge, objective, rows.validation)
        blocks = list(chain(*hub.stacks(student.model).values())) if options.shard in ("student", "both") else []
        fewest = min(options.batch_size, len(rows.train) or len(self.prompts.train))
        if blocks and fewest < processes.count():
            raise TuteeError(
                f"--shard needs a row for each of the {processes.count()} processes, and a step has {fewest}. Raise "
                f"--batch-size."
            )
        with reusing_memory(student.device):
            history = fit(
                self._with_features(objective, np.concatenate([rows.train, self.prompts.train])[:2]).limit(
                    options.micro_batch_size
                ),
                Recipe.of(options),
                student.arithmetic,
                validation=Validation(judge, int(np.clip(affordable, 2, 20))) if len(watched) else None,
                checkpoint_path=checkpoint,
                checkpoint_seconds=options.checkpoint_seconds,
                label=label,
                sharded_blocks=blocks,
            )
        if wrapper and options.merge_lora:
            student, wrapper = student.with_model(lora.merge(wrapper)), None
        release_memory()
        return Trained(student, history, wrapper)

    def _with_features(self, objective: TokenTargets, rows: np.ndarray) -> Objective:
        student, mix, corpus = objective.student, objective.mix, self.scene.corpus
        if not self.tutor or not mix.teacher_weight:
            return objective
        # Its own words serve as the answer of a row that has none.
        read = (corpus.rows[index] for index in rows)
        pairs = [
            corpus.pair(row if row.answers else corpus.answered(row, corpus.student.answer(row.question)))
            for row in read
        ]
        with processes.alone():
            sample = TokenTargets(student, self.teacher, mix.exact, lambda _: pairs, None).prepare(0)
        strength = mix.teacher_weight * (self.options.feature_weight or 1)
        with seeded(self.options.seed):
            return WithFeatures(
                objective, student.model, partial(mask_of, student), self.tutor, strength, sample, student.arithmetic
            )

    def _judge(self, objective: TokenTargets, rows: np.ndarray) -> Judgement:
        """The trained objective itself, on the validation rows."""
        share, loss = 0.0, 0.0
        if isinstance(objective, OnPolicy):
            prompts, share = self.prompts.validation.tolist(), objective.rollouts.share
            drawn = self._draw(objective.student, False, prompts, [-1] * len(prompts))
            loss = share * objective.mean_loss([self._pair(answer) for answer in drawn], objective.own_mix)
        if len(rows) and share < 1:
            loss += (1 - share) * objective.mean_loss(self.scene.corpus.pairs(rows), objective.mix)
        if not np.isfinite(loss):
            raise NotFiniteError("The student's validation loss is not finite.")
        return Judgement(None, loss)

    def _rollouts(self, student: LanguageModel) -> Rollouts:
        options, stream = self.options, self._stream(self.prompts.train, 1)
        assert options.on_policy and options.rollout_steps and options.steps
        draw = partial(self._draw, student, bool(options.policy_gradient))
        return Rollouts(
            options.on_policy,
            options.rollout_steps,
            options.steps,
            lambda nth: stream.at(nth).tolist(),
            draw,
            self._pair,
        )

    def _draw(self, student: LanguageModel, guided: bool, rows: Sequence[int], steps: Sequence[int]) -> list[Drawn]:
        """Each process draws its share, and all get all."""
        own = processes.share(len(rows))
        parts = processes.gathered(self._draw_own(student, guided, [rows[n] for n in own], [steps[n] for n in own]))
        return [parts[place % len(parts)][place // len(parts)] for place in range(len(rows))]

    def _draw_own(self, student: LanguageModel, guided: bool, rows: Sequence[int], steps: Sequence[int]) -> list[Drawn]:
        corpus, guide = self.scene.corpus, None
        read = [corpus.rows[index] for index in rows]
        if guided:
            columns = torch.from_numpy(corpus.bridge.to_teacher(np.arange(student.vocabulary))).long()
            theirs = [row.teacher_prompt for row in read]
            guide = Guide(
                self.teacher.model, corpus.teacher, self.teacher.head, theirs, columns.to(student.device), TEACHER_SHARE
            )
        decoding = replace(self.scene.decoding, temperature=self.options.sampling_temperature or 1.0)
        seeds = [(self.options.seed, step + 1, row) for row, step in zip(rows, steps, strict=True)]
        answers = generate(student, corpus.student, [row.prompt for row in read], decoding, seeds=seeds, guide=guide)
        return [
            (rows[a.row], a.ids.tolist(), a.log_chances.tolist() if guided and a.log_chances is not None else [])
            for a in sorted(answers, key=lambda answer: answer.row)
        ]

    def _pair(self, drawn: Drawn) -> Pair:
        corpus, (row, ids, chances) = self.scene.corpus, drawn
        pair = corpus.pair(corpus.answered(corpus.rows[row], tokens(ids)))
        return pair._replace(log_chances=np.array(chances[: len(pair.student.labels)], np.float32)) if chances else pair
