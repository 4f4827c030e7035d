"""Sequence-level distillation from a teacher behind an API: the student learns the answers that are bought."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tutee import options as case
from tutee import progress
from tutee.errors import TuteeError, flag
from tutee.models.fingerprint import fingerprint
from tutee.models.generation import Decoding
from tutee.objectives.token_targets import Mix
from tutee.options import TrainOptions
from tutee.report import Estimate
from tutee.workflows.buying import buying_order
from tutee.workflows.language.lesson import Lesson, Rows
from tutee.workflows.language.planning import LanguagePlan
from tutee.workflows.language.scene import room_for_answers
from tutee.workflows.opening import Named

DEFAULT_STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEED_PROBABILITIES = ("on_policy", "features", "teacher_cache", "beams")


class ImitationPlan(LanguagePlan):
    def __init__(
        self, options: TrainOptions, kind: str, teacher: Named, student: Named | None, ledger: Path | None
    ) -> None:
        self._refuse_unteachable(options, teacher.name)
        super().__init__(options, kind, teacher, student or Named.of(DEFAULT_STUDENT, "student"), ledger)

    def _refuse_unteachable(self, options: TrainOptions, name: str) -> None:
        given = [option for option in NEED_PROBABILITIES if getattr(options, option)]
        given += ["teacher_weight"] * (options.teacher_weight not in ("auto", 1))
        if given:
            raise TuteeError(
                f"{flag(given[0])} needs the teacher's probabilities, and {name} gives only its answers. A vllm: "
                f"teacher gives them."
            )
        if options.sequence_level is False:
            raise TuteeError(f"--no-sequence-level leaves {name} nothing to teach. Leave it out.")

    def _cases_of_the_data(self) -> set[str]:
        return {case.WITH_DRAWS}

    def _for_the_teacher(self, rows: np.ndarray) -> np.ndarray:
        """Where the data answers every prompt, the teacher can teach only by answering them anew."""
        anew = self.options.sequence_level is None and self.answered[self.split.train].all()
        return rows if anew else super()._for_the_teacher(rows)

    def settle(self, earlier: dict[str, Any]) -> None:
        assert self.scene.student
        self.student, self.scene.student = self.scene.student, None
        self.options = self.options.replace(**earlier)

    def _wanted(self) -> np.ndarray:
        corpus, split = self.scene.corpus, self.split
        asked = replace(
            split, train=self._for_the_teacher(split.train), validation=self._for_the_teacher(split.validation)
        )
        sample = self.teacher.requests(corpus.rows[index] for index in np.argsort(corpus.identities)[:1000])
        return buying_order(
            asked,
            self.scene.account.affords(sample),
            corpus.identities,
            np.zeros(len(self.answered), bool),
            lambda rows: [corpus.rows[index].question for index in rows],
        )

    def estimate(self) -> Estimate:
        requests = self.teacher.requests(self.scene.corpus.rows[index] for index in self._wanted())
        return self.scene.account.estimate([self.teacher.chat.estimate(requests)])

    def buy(self) -> str:
        split, bought = self.split, self.teacher.buy(self.scene.corpus, self._wanted())
        asked = self._for_the_teacher(split.train)
        self._bought = Rows(*(np.intersect1d(rows, bought) for rows in (split.train, split.validation)))
        useful = np.union1d(bought, np.flatnonzero(self.answered | bool(self.options.on_policy)))
        train, validation = (np.intersect1d(rows, useful) for rows in (split.train, split.validation))
        self.split = replace(split, train=train, validation=validation, eval=np.intersect1d(split.eval, bought))
        self.scene.account.refuse_too_few(
            evaluation=self.split.eval, training=self._bought.train if len(asked) else train
        )
        return fingerprint(np.sort(bought).tobytes())

    def weigh(self) -> dict[str, Any]:
        return {"weight": 1.0, "rows": 0, "reason": ""}

    def lesson(self, weight: float) -> Lesson:
        scene, sides = self.scene, Rows(self.split.train, self.split.validation)
        made = [scene.with_teacher_answers(rows, scene.decoding, 0, False) for rows in self._bought]
        own = Rows(*(rows[self.answered[rows]] for rows in sides))
        taught = Rows(
            *(np.concatenate([np.setdiff1d(a, b), c]) for a, b, c in zip(own, self._bought, made, strict=True))
        )
        sizes = scene.corpus.sizes[taught.train if len(taught.train) else sides.train]
        scene.decoding = Decoding(min(self.teacher.max_tokens, room_for_answers(sizes[:, 1])))
        self.options = self.resolved(self.options, sizes.sum(1), False).replace(max_new_tokens=self.teacher.max_tokens)
        self.from_teacher = len(made[0])
        progress.say(f"Method: {self.method(weight)}.")
        students = [self.student, *([copy.deepcopy(self.student)] if self._has_control(own) else [])]
        return Lesson(self.options, scene, self.teacher, students, Mix(0.0), taught, own, sides, None)

    def method(self, weight: float) -> str:
        return super().method(0)
