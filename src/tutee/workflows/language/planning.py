"""From options to a language `Lesson`: the method chosen, rows split, the student built, the teacher asked."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tutee import options as case
from tutee import processes, progress
from tutee.data.batching import Stream
from tutee.data.splits import Splitter
from tutee.errors import TuteeError, counted
from tutee.models import hub, kinds, specs
from tutee.models.fingerprint import fingerprint
from tutee.models.hardware import Arithmetic
from tutee.objectives.token_targets import Mix
from tutee.options import MASKED, TOKEN_LOSSES, TrainOptions
from tutee.workflows.language import defaults
from tutee.workflows.language.caching import fill_cache
from tutee.workflows.language.conflicts import refuse_conflicts
from tutee.workflows.language.features import tutor_of
from tutee.workflows.language.lesson import Lesson, Rows
from tutee.workflows.language.measure import bits_per_byte
from tutee.workflows.language.scene import LanguageScene
from tutee.workflows.language.student import cut_student
from tutee.workflows.opening import Named
from tutee.workflows.planning import check_loss
from tutee.workflows.splitting import ROLES, data_by_role
from tutee.workflows.tutor import feature_cases

CHECKED_ROWS, NEIGHBOURS = 32, 8
STATE_BYTES = 36
"""For each of the student's parameters: two checkpoints, while one replaces the other, and the saved model."""


class _Splitter(Splitter):
    """A row holds many tokens, so fewer rows give a sure score."""

    max_eval_rows, max_validation_rows, min_validation_labels = 300, 100, 4


class LanguagePlan:
    """Making one checks all the input, and asks nothing of the teacher."""

    def __init__(
        self, options: TrainOptions, kind: str, teacher: Named, student: Named | None, ledger: Path | None = None
    ) -> None:
        self.asked = self.options = options
        data = data_by_role(options)
        self.scene = scene = LanguageScene(
            options, kind, teacher, student, data, bool(options.sequence_level or options.on_policy), ledger
        )
        self.origin = "cut" if student is None else "fresh" if kinds.config_file(student.found) else "trained"
        generating = {case.WITH_DRAWS, case.WITH_TEACHER_ANSWERS} if scene.has_prompts else set()
        options.refuse_idle(self._cases() | generating | {case.WITH_SAME_WIDTH})
        if options.on_policy and "loss" not in options.model_fields_set:
            self.options = options = options.replace(loss="reverse-kl")
        refuse_conflicts(options, self.origin, local_causal=not scene.remote and kind == case.CAUSAL)
        scene.open(options.seed)
        self.teacher: Any = scene.teacher or scene.remote
        self.answered = scene.corpus.sizes[:, 1] > 0
        self._split()
        self.cases = self._cases() | self._cases_of_the_data()
        options.refuse_idle(self.cases)
        if options.loss not in TOKEN_LOSSES:
            check_loss(options.loss, 11 if scene.shared else 2)
        if not scene.shared and (options.policy_gradient or options.teacher_cache == "sampled"):
            raise TuteeError("--policy-gradient and --teacher-cache sampled need one tokenizer for both models.")
        scene.refuse_unscorable(self.split.eval)
        self.identity = self._identity()  # now, before the student is built and the teacher adds its answers

    def _cases(self) -> set[str]:
        options, is_cut = self.options, self.origin == "cut"
        holds = {case.WITH_CUT: is_cut, case.WITH_LORA: bool(options.lora)}
        holds |= {case.WITH_ON_POLICY: bool(options.on_policy), case.WITH_TRANSFORMERS: True}
        return self.scene.cases | feature_cases(options) | case.holding(holds)

    def _cases_of_the_data(self) -> set[str]:
        scene, asks = self.scene, len(self._for_the_teacher(self.split.train)) > 0
        models = (scene.student or self.teacher.model, self.teacher.model)
        widths = {model.model.config.get_text_config().hidden_size for model in models}
        alike = scene.shared and len(widths) == 1 and (scene.kind == MASKED or all(model.fused for model in models))
        holds = {case.WITH_DRAWS: asks or self.options.on_policy, case.WITH_TEACHER_ANSWERS: asks}
        return case.holding(holds | {case.WITH_SAME_WIDTH: alike})

    def _split(self) -> None:
        scene, options, corpus = self.scene, self.options, self.scene.corpus
        groups = corpus.groups
        if not scene.has_prompts and len(groups) >= 50 * NEIGHBOURS:  # neighbouring blocks share their subject
            for rows in corpus.roles.values():
                runs = groups.max() + 1 + np.arange(len(rows)) // NEIGHBOURS
                groups[rows] = np.where(groups[rows] < 0, runs, groups[rows])
        splitter = _Splitter(
            corpus.identities, self.answered - 1, groups if groups.max() >= 0 else None, not options.allow_duplicates
        )
        data, unlabelled, validation, evaluation = (corpus.roles.get(role, np.zeros(0, int)) for role in ROLES)
        if scene.has_prompts:
            self.answered[unlabelled] = splitter.labelled[unlabelled] = False
            splitter.strata[unlabelled] = -1
        self.split = splitter.split(data, unlabelled, validation, evaluation, options.validation_share)
        scene.notes.add(*self.split.notes("prompt"))
        if not self.answered[self.split.train].any() and options.sequence_level is False and options.on_policy != 1:
            raise TuteeError(
                "No training row has an answer. Leave --no-sequence-level out, and the teacher gives them."
            )

    def _for_the_teacher(self, rows: np.ndarray) -> np.ndarray:
        """The rows whose answers come from the teacher."""
        options = self.options
        if options.on_policy == 1 or options.sequence_level is False:
            return rows[:0]
        return rows if options.sequence_level else rows[~self.answered[rows]]

    def _identity(self) -> dict[str, str | None]:
        """What a resumed run must share with the one it continues, beside its options."""
        student, loss = self.scene.student, specs.imported(self.options.loss, "loss")
        return {
            "other data": self.scene.corpus.digest.hexdigest(),
            "another teacher": self.teacher.name if self.scene.remote else self.teacher.fingerprint,
            "another student": fingerprint(student.model) if student else None,
            "another loss": fingerprint(loss if callable(loss) else None),
        }

    def settle(self, earlier: dict[str, Any]) -> None:
        """Build the student and fill in the options. `earlier` are a resumed run's."""
        scene, train = self.scene, self.split.train
        options = self.options.replace(**earlier)
        self.teacher.stores = options.teacher_cache != "none" and scene.kind != MASKED
        scene.settle_teacher(options.teacher_precision, train)
        if scene.student is None:
            self.student, options = cut_student(scene, options, train)
        else:
            self.student, scene.student = scene.student, None
        same_width = hub.width(self.student.model) == hub.width(self.teacher.model.model)
        if self.origin == "cut" and options.cosine_weight and not same_width:
            raise TuteeError("--cosine-weight needs a student as wide as the teacher. Use --features hidden.")
        self.tutor = tutor_of(scene, self.student, scene.sample(train, 2), options)
        sizes = scene.corpus.sizes[train]
        guessed = np.where(sizes[:, 1] > 0, sizes[:, 1], np.minimum(sizes[:, 0], scene.decoding.max_new_tokens))
        self.teacher.reserve = STATE_BYTES * self.student.model.num_parameters()
        options = options.replace(teacher_precision=self.teacher.precision)
        self.options = self.resolved(options, sizes[:, 0] + guessed, same_width)

    def buy(self) -> str | None:
        """A mark of the rows that an API answered."""
        return None

    def resolved(self, options: TrainOptions, sizes: np.ndarray, same_width: bool) -> TrainOptions:
        scene, parameters = self.scene, self.student.model.num_parameters()
        no_fp16 = options.shard or "t5" in self.student.model.config.model_type  # T5's activations overflow it
        choose = Arithmetic.choose if no_fp16 else Arithmetic.for_training
        return options.replace(
            **defaults.recipe_defaults(options, self.student, self.origin, sizes, same_width),
            task=scene.teacher_kind,
            metric=options.metric or scene.usual_metric,
            precision=choose(self.student.device, options.precision, parameters).precision,
            validation_share=self.split.validation_share,
            max_length=scene.corpus.max_length,
            max_new_tokens=scene.decoding.max_new_tokens,
            device=str(self.student.device),
        )

    def weigh(self) -> dict[str, Any]:
        """The teacher's share. One that predicts the data worse than the untrained student has nothing to teach."""
        options, split = self.options, self.split
        if options.teacher_weight != "auto":
            return {"weight": options.teacher_weight, "rows": 0, "reason": ""}
        usual = defaults.MASKED_TEACHER_WEIGHT if self.scene.kind == MASKED else defaults.TEACHER_WEIGHTS[self.origin]
        rows = np.concatenate([split.validation, split.train])
        rows = rows[self.answered[rows]][:CHECKED_ROWS]
        if not self.answered[split.train].any() or options.on_policy or options.sequence_level:
            return {"weight": usual, "rows": 0, "reason": ""}
        theirs, own = processes.agreed(bits_per_byte(self.scene, rows, self.student))
        found = f"On {counted(len(rows), 'row')} the teacher needs {theirs:.3g} bits a byte"
        found += f" and the untrained student {own:.3g}"
        weight = usual if theirs < own else 0.0
        ending = f", so its weight is {usual:g}." if weight else ", so it is not used. --teacher-weight overrides that."
        return {"weight": weight, "rows": len(rows), "reason": found + ending}

    def lesson(self, weight: float) -> Lesson:
        """Get the teacher's answers and targets, and let its body go if they are all stored."""
        scene, split, options = self.scene, self.split, self.options
        if unused := weight == 0 and self.asked.teacher_weight == "auto":  # nor for anything else, also in a repeat
            options = self.options = options.replace(
                sequence_level=False, cosine_weight=0.0, beams=None, sampling_temperature=None
            )
        loss = options.loss if options.loss in TOKEN_LOSSES else specs.function(options.loss, "loss")
        assert options.temperature and options.batch_size and options.steps
        mix = Mix(weight, options.temperature, loss, options.cosine_weight or 0, scene.form)
        decoding = replace(scene.decoding, temperature=options.sampling_temperature or 0.0, beams=options.beams or 1)
        own = Rows(*(rows[self.answered[rows]] for rows in (split.train, split.validation)))
        asked = Rows(*(self._for_the_teacher(rows) for rows in (split.train, split.validation)))
        fixed_steps = options.steps - int(options.steps * (options.on_policy or 0) + 1e-9)
        kept = np.setdiff1d(own.train, asked.train)
        # A short run need not pay for rows that it will not reach.
        reached = _reached(np.union1d(kept, asked.train), fixed_steps, options)
        asked = asked._replace(train=np.intersect1d(asked.train, reached))
        keep_states = self._states_fit(mix, len(asked.train) * decoding.max_new_tokens)
        made = [scene.with_teacher_answers(rows, decoding, options.seed, keep_states) for rows in asked]
        taught = Rows(
            np.concatenate([np.intersect1d(kept, reached), made[0]]),
            np.concatenate([np.setdiff1d(own.validation, asked.validation), made[1]]),
        )
        if cut_off := scene.corpus.counts["teacher_cut_off"]:
            scene.notes.add(
                f"--max-new-tokens {decoding.max_new_tokens} cut off {counted(cut_off, 'answer')} of the teacher's."
            )
        self.from_teacher = len(made[0])
        mix, form, all_cached = fill_cache(scene, mix, taught, options.teacher_cache)
        self.options = options.replace(teacher_cache=form)
        if not unused:
            progress.say(f"Method: {self.method(weight)}.")
        if not options.on_policy and all_cached and not self.tutor:
            self.teacher.release()
        needs_control = self._has_control(own) and (weight > 0 or self.from_teacher > 0)
        students = [self.student, *([copy.deepcopy(self.student)] if needs_control else [])]
        del self.student
        return Lesson(
            self.options,
            scene,
            self.teacher,
            students,
            mix,
            taught,
            own,
            Rows(split.train, split.validation),
            self.tutor,
        )

    def _has_control(self, own: Rows) -> bool:
        too_few = self.options.shard in ("student", "both") and 0 < len(own.train) < processes.count()
        if too_few and self.options.control:
            self.scene.notes.add("There is no control: a sharded one needs an answered row for each process.")
        return self.options.control and len(own.train) > 0 and not too_few

    def _states_fit(self, mix: Mix, tokens: int) -> bool:
        teacher = self.teacher
        wanted = (
            teacher.stores and self.scene.shared and mix.teacher_weight > 0 and self.options.teacher_cache != "sampled"
        )
        return wanted and tokens * teacher.width * teacher.dtype.itemsize <= processes.agreed(teacher.room())

    def method(self, weight: float) -> str:
        options, loss = self.options, getattr(self.options.loss, "__name__", self.options.loss)
        level = (
            f"word-level distillation ({loss}{'' if self.scene.shared else ', on spans that both tokenizers share'})"
        )
        if not self.scene.has_prompts:
            return f"pre-training on raw text, by {level}" if weight else "pre-training on raw text"
        own = f"on-policy distillation ({loss}{', with a policy gradient' * bool(options.policy_gradient)})"
        if options.on_policy == 1:
            return own
        fixed = f"{level} on the answers in the data" if weight else "fine-tuning on the answers in the data"
        if self.from_teacher:
            fixed = f"sequence-level distillation on {counted(self.from_teacher, 'answer')} of the teacher's"
            fixed += f", with {level}" * (weight > 0)
        return f"{own} in {options.on_policy:.0%} of the steps, and else {fixed}" if options.on_policy else fixed


def _reached(rows: np.ndarray, steps: int, options: TrainOptions) -> np.ndarray:
    assert options.batch_size
    if steps * options.batch_size >= len(rows):
        return rows
    return Stream(rows, steps * options.batch_size, (options.seed,)).at(0) if steps else rows[:0]
