"""What every verb starts with for language models: the models opened, and the rows read in the tokens of both."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from tutee import extras, progress
from tutee import options as case
from tutee.data.dialogues import Dialogue, Document, TextReader
from tutee.data.examples import Example, fitted, tokens
from tutee.errors import TuteeError, choice_hint, counted
from tutee.models import kinds
from tutee.models.blocks import seeded
from tutee.models.dialect import Dialect
from tutee.models.generation import Decoding
from tutee.models.hardware import choose_device
from tutee.options import CAUSAL, LANGUAGE_MODELS, MASKED, SEQ2SEQ, TEXT_METRICS, RunOptions
from tutee.tasks.language import Corpus, Row
from tutee.teachers.language import LanguageTeacher
from tutee.teachers.targets import LIKELIHOODS, STATES, Form
from tutee.workflows.buying import Account
from tutee.workflows.language.remote import RemoteTeacher
from tutee.workflows.opening import Named
from tutee.workflows.prompting import open_model

HELD_OUT = ("eval_data", "validation_data")
USUAL_LENGTH, BLOCK_LENGTHS = 1024, {CAUSAL: 512, MASKED: 128}
USUAL_NEW_TOKENS = 256
SAMPLE_ROWS, SAMPLE_LENGTH = 8, 128
FIRST_ROWS = 20


def text_reader(options: RunOptions, tasks: Sequence[str], prompts: bool) -> TextReader:
    """With `prompts`, a lone column of texts holds prompts and not raw text."""
    if len(options.text_column or ()) > 1:
        raise TuteeError(
            "A language model reads one --text-column. For two give --prompt-column and --completion-column."
        )
    prompts = prompts or SEQ2SEQ in tasks or bool(options.instruction)
    named = options.text_column[0] if options.text_column else None
    return TextReader(
        options.prompt_column or (named if prompts and MASKED not in tasks else None),
        getattr(options, "completion_column", None),
        None if prompts and MASKED not in tasks else named,
        getattr(options, "group_column", None),
        options.instruction,
        "only documents" if MASKED in tasks else "prompts" if prompts else "documents",
        refuse_labels=getattr(options, "task", "") is None and not prompts,
    )


def room_for_answers(lengths: np.ndarray) -> int:
    return math.ceil(np.quantile(lengths[lengths > 0], 0.95) * 1.25 / 16) * 16 if lengths.any() else USUAL_NEW_TOKENS


class LanguageScene:
    def __init__(
        self,
        options: case.ScoringOptions,
        kind: str,
        teacher: Named | None,
        student: Named | None,
        data: Mapping[str, Any],
        prompts: bool = False,
        ledger: Path | None = None,
    ) -> None:
        """Without a `student`, the rows are read for one that is to be cut from the teacher.

        Only the first rows are read here, so that a fault in them is found before any model loads.
        """
        self.options, self.notes = options, progress.Notes()
        self.account = Account(options, options.cache_folder(), ledger)
        self.remote = RemoteTeacher(teacher.found, options, self.account) if teacher and teacher.is_api else None
        self._named, self._student = None if self.remote else teacher, student
        reads_labels, prompts = self.remote is not None and hasattr(options, "eval_data"), prompts or bool(self.remote)
        self.teacher_kind = kind
        self.kind = student.task if student and teacher and student.task in LANGUAGE_MODELS else kind
        if (self.kind == MASKED) != (kind == MASKED):
            raise TuteeError(f"A {kind} teacher cannot teach a {self.kind} student. Choose another --student.")
        self._check_metric(options.metric)
        self._items: dict[str, Iterator[Dialogue | Document]] = {}
        self.has_prompts, self._joins = False, False
        for role in sorted(
            (role for role, given in data.items() if given is not None), key=lambda role: role != "data"
        ):
            reader = text_reader(options, [kind, self.kind], prompts or self.has_prompts)
            reader = replace(reader, refuse_labels=reader.refuse_labels or (reads_labels and not options.task))
            note = None if role == "unlabelled" else self.notes.add
            items = replace(reader, open_chats=prompts or role == "unlabelled", note=note).read(data[role], role)
            first = list(islice(items, FIRST_ROWS))
            if role == "data":
                self.has_prompts = any(isinstance(item, Dialogue) for item in first)
                answers = [item.answer for item in first if isinstance(item, Dialogue) and item.answer]
                self._joins = bool(answers) and all(answer[0].isspace() for answer in answers)
            self._items[role] = chain(first, items)
        holds = {case.WITH_PROMPTS: self.has_prompts, case.WITH_GENERATION: kind != MASKED}
        holds |= {case.WITH_API: bool(self.remote), case.WITH_LOGITS: not self.remote}
        self.cases = {
            case.WITH_LANGUAGE,
            case.WITH_TEXT,
            *case.holding(holds),
        }

    def _check_metric(self, metric: Any) -> None:
        known = TEXT_METRICS[:1] if self.kind == MASKED else TEXT_METRICS[2:] if self.remote else TEXT_METRICS
        if metric is not None and metric not in known:
            hint = choice_hint(metric, known)
            raise TuteeError(
                f"--metric {getattr(metric, '__name__', metric)} does not score this language model. {hint}"
            )
        if metric in ("bleu", "chrf"):
            extras.require("bleu", f"--metric {metric}")

    def open(self, seed: int | None = None) -> None:
        """Load the models and tokenize all rows. With a `seed` the student is one to train, and may be fresh."""
        options, root = self.options, self.options.cache_folder()
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TuteeError(f"The cache {root} cannot be written ({error.strerror}). See --cache-dir.") from None
        spread = choose_device(options.device) if getattr(options, "shard", None) in ("teacher", "both") else None
        placed = options.replace(device="cpu") if spread else options
        opening = partial(open_model, self._named, self.teacher_kind, placed) if self._named else None
        self.teacher = LanguageTeacher(opening, root, spread) if opening else None
        theirs = self.teacher.model if self.teacher else None
        with seeded(seed or 0):
            spare = theirs.tokenizer if theirs and seed is not None else None
            if self.remote and self._student and kinds.config_file(self._student.found):
                raise TuteeError(
                    "A student from a config takes its teacher's tokenizer, and an API has none. Name a trained one."
                )
            self.student = open_model(self._student, self.kind, options, spare) if self._student else None
        models = [model for model in (self.student, theirs) if model]
        self.notes.add(*(sentence for model in models for sentence in model.slow_paths()))
        self._read([Dialect(model, self._joins) for model in models], root)
        if theirs and theirs.tokenizer.chat_template and not self.has_prompts and seed is not None:
            progress.say("The data is read as raw text. If each line or text is a prompt, add --sequence-level.")
        self.shared = self.corpus.bridge.shared
        if self.kind == MASKED and not self.shared:
            raise TuteeError("A masked student needs its teacher's tokenizer. Leave --student out to cut one from it.")
        if options.metric == "perplexity" and not self.shared:
            raise TuteeError("Perplexities under different tokenizers cannot be compared. Use --metric bits-per-byte.")
        self.form = Form(STATES if self.shared else LIKELIHOODS)

    def _read(self, dialects: list[Dialect], scratch: Path) -> None:
        student, teacher = dialects[0], dialects[-1]
        usual = USUAL_LENGTH if self.has_prompts else BLOCK_LENGTHS[self.kind]
        length = min(self.options.max_length or usual, student.limit, teacher.limit)
        self.corpus = corpus = Corpus(student, teacher, length, scratch)
        # The teacher's template or tokenizer may need more tokens for the same row.
        teacher.limit, student.limit = min(teacher.limit, length + (128 if corpus.bridge.shared else length)), length
        corpus.keeps_turns = self.remote is not None
        corpus.drops_repeats = hasattr(self.options, "eval_data") and "eval_data" not in self._items
        for role in sorted(self._items, key=[*HELD_OUT, *self._items].index):
            corpus.read(role, self._items.pop(role), role in HELD_OUT)
            if not len(corpus.roles[role]):
                raise TuteeError(f"--{role.replace('_', '-')} has no row with a text that is not held out elsewhere.")
        counts = corpus.counts
        if counts["skipped"]:
            self.notes.add(f"Skipped {counted(counts['skipped'], 'row')} without a prompt or a text.")
        if counts["truncated"]:
            self.notes.add(f"Cut {counted(counts['truncated'], 'row')} to {length:,} tokens. See --max-length.")
        if counts["repeated"]:
            self.notes.add(
                f"Left out {counted(counts['repeated'], 'repeated document')}, which could end up held out too."
            )
        if counts["overlapping_lines"]:
            self.notes.add(f"Left out {counted(counts['overlapping_lines'], 'line')} that held-out text also has.")
        lengths = corpus.sizes[:, 1]
        usual = room_for_answers(lengths)
        if getattr(self.options, "sequence_level", None) or not lengths.all():  # the teacher answers at its own length
            usual = max(usual, USUAL_NEW_TOKENS)
        self.decoding = Decoding(self.options.max_new_tokens or min(usual, length))

    @property
    def usual_metric(self) -> str:
        return "rouge-l" if self.remote else "perplexity" if self.shared else "bits-per-byte"

    def refuse_unscorable(self, rows: np.ndarray) -> None:
        if (metric := self.options.metric) in TEXT_METRICS[2:] and not len(self.corpus.rows[rows[0]].prompt):
            raise TuteeError(f"--metric {metric} scores answers to prompts, and the evaluation rows are raw text.")

    def sample(self, rows: np.ndarray, count: int = SAMPLE_ROWS) -> list[Example]:
        """A few short rows as the teacher reads them. They are chosen by content, so not by the seed."""
        corpus, examples = self.corpus, []
        for index in rows[np.argsort(corpus.identities[rows], kind="stable")[:count]]:
            row = corpus.rows[index]
            if not row.answers:  # its own words serve as an answer
                row = corpus.answered(row, corpus.student.answer(row.question))
            if row.contexts:
                theirs, answers = fitted(row.teacher_contexts, row.answers, SAMPLE_LENGTH)
                row = row._replace(contexts=row.contexts[: len(answers)], teacher_contexts=theirs, answers=answers)
            examples.append(corpus.pair(row).teacher)
        return examples

    def settle_teacher(self, precision: str, rows: np.ndarray) -> None:
        assert self.teacher
        self.teacher.settle(precision, self.sample(rows), self.corpus.bridge.columns)

    def typical(self, rows: np.ndarray) -> Row:
        """A row of the median length, to time the models on."""
        return self.corpus.rows[rows[np.argsort(self.corpus.sizes[rows].sum(1), kind="stable")[len(rows) // 2]]]

    def prompts_of(self, row: Row) -> tuple[np.ndarray, np.ndarray]:
        """The student's and the teacher's. A block's is its first words."""
        if len(row.prompt):
            return row.prompt, row.teacher_prompt
        bridge, start = self.corpus.bridge, row.answers[0][:32]
        theirs = bridge.to_teacher(start) if self.shared else bridge.align(start)[0]
        return tokens(row.contexts[0], start), tokens(row.teacher_contexts[0], theirs)

    def with_teacher_answers(self, rows: np.ndarray, decoding: Decoding, seed: int, keep_states: bool) -> np.ndarray:
        """New rows, in which the teacher answers these rows' prompts."""
        corpus, made = self.corpus, []
        if self.remote:
            for row in (corpus.rows[index] for index in rows):
                made.append(corpus.add(corpus.answered(row, corpus.student.answer(self.remote.replies([row])[0].text))))
            return np.array(made, int)
        assert self.teacher
        for start in range(0, len(rows), 1 << 15):
            part = [corpus.rows[index] for index in rows[start : start + (1 << 15)]]
            answers = self.teacher.answers(
                corpus.teacher, [row.teacher_prompt for row in part], decoding, seed, keep_states
            )
            for row, answer in zip(part, answers, strict=True):
                made.append(corpus.add(corpus.answered(row, corpus.bridge.to_student(answer))))
                corpus.counts["teacher_cut_off"] += not corpus.teacher.ended(answer)
        return np.array(made, int)
