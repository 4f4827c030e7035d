"""Word-level and on-policy distillation from a teacher on a vLLM server."""

from dataclasses import replace
from typing import Any

import numpy as np

from tutee import options as case
from tutee.errors import TuteeError
from tutee.models import specs
from tutee.objectives.token_targets import Mix
from tutee.options import CAUSAL, TOKEN_LOSSES, TrainOptions
from tutee.teachers.served import ServedTeacher
from tutee.teachers.targets import LIKELIEST, Form
from tutee.workflows.language import defaults
from tutee.workflows.language.imitation import ImitationPlan
from tutee.workflows.language.lesson import Lesson
from tutee.workflows.language.planning import LanguagePlan


class ServingPlan(ImitationPlan):
    def _refuse_unteachable(self, options: TrainOptions, name: str) -> None:
        unusable = ("features", "beams", "teacher_cache", "policy_gradient", "max_requests", "max_cost", "dry_run")
        options.refuse_changed(unusable, f"with {name}, which scores every row and gives only its likeliest tokens")
        if options.temperature not in (None, 1):
            raise TuteeError(f"{name} gives only its likeliest tokens, which no other --temperature than 1 fits.")

    def _cases(self) -> set[str]:
        if self.scene.kind != CAUSAL:
            raise TuteeError("A vLLM server scores the tokens of a causal student only. Choose another --student.")
        return super()._cases() | {case.WITH_LOGITS}

    def _for_the_teacher(self, rows: np.ndarray) -> np.ndarray:
        return LanguagePlan._for_the_teacher(self, rows)

    def settle(self, earlier: dict[str, Any]) -> None:
        super().settle(earlier)
        options, remote = self.options, self.teacher
        remote.served = ServedTeacher(
            remote.chat.server,
            self.scene.corpus.student,
            options.cache_folder(),
            self.student.device,
            options.concurrency,
        )

    def weigh(self) -> dict[str, Any]:
        given = self.options.teacher_weight
        return {"weight": defaults.TEACHER_WEIGHTS[self.origin] if given == "auto" else given, "rows": 0, "reason": ""}

    def lesson(self, weight: float) -> Lesson:
        lesson, corpus, served = super().lesson(weight), self.scene.corpus, self.teacher.served
        options = lesson.options
        loss = options.loss if options.loss in TOKEN_LOSSES else specs.function(options.loss, "loss")
        mix, rows = Mix(weight, 1.0, loss, form=Form(LIKELIEST)), np.concatenate(lesson.taught)
        if weight and options.on_policy != 1:
            served.fill((corpus.pair(corpus.rows[index]).teacher for index in rows), len(rows), mix.form)
        return replace(lesson, teacher=served, mix=mix)

    def method(self, weight: float) -> str:
        return f"{LanguagePlan.method(self, weight)}, on the teacher's 20 likeliest tokens"
