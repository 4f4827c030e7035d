"""`tutee synthesize`: prompts -> answers -> filters -> a file, and the rejected rows beside it."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from tutee import options as case
from tutee import progress
from tutee.data.dialogues import TextReader
from tutee.errors import TuteeError, counted, refuse_any
from tutee.files import json_line
from tutee.models import specs
from tutee.options import SynthesisOptions
from tutee.report import Estimate, Funnel
from tutee.synthesis import judging, reading
from tutee.synthesis.drafts import Draft, Source
from tutee.synthesis.filters import FUNNEL, SURPLUS, Filters
from tutee.synthesis.self_instruct import ASKED, SelfInstruct
from tutee.synthesis.textbook import Textbook
from tutee.synthesis.writers import Answering, Revising
from tutee.teachers.api import ApiChat
from tutee.teachers.chat import Chat, Request
from tutee.teachers.ensemble import CachedTeacher
from tutee.teachers.language import LanguageTeacher
from tutee.teachers.local_chat import LocalChat
from tutee.teachers.prompted import ApiClassifier, LocalClassifier
from tutee.teachers.providers import Endpoint
from tutee.workflows.buying import Account
from tutee.workflows.opening import Named
from tutee.workflows.output import Output
from tutee.workflows.prompting import open_model

ANSWER_TOKENS, TEXT_TOKENS = 512, 1024
TASK_TEMPERATURE, TEXT_TEMPERATURE = 0.9, 0.7
LEAST_ROUND, FIRST_ROUND, MOST_ROUND, BARREN_ROWS = 4, 64, 8192, 64


def synthesize(teacher: Any = None, **given: Any) -> Funnel | Estimate:
    """Have a teacher write rows, and filter them. Without `out=`, the result holds `rows` and `rejected_rows`."""
    options = SynthesisOptions.parse({"teacher": teacher, **given})
    _check(options)
    out = None if options.dry_run else options.out
    with progress.silenced(options.quiet), Output.claim(out, "synthesize", options.overwrite, is_file=True) as output:
        names = [out.name, f"{out.stem}.rejected.jsonl"] if out else []
        if output:
            output.refuse_foreign(names)
        work = _Work(options, output.ledger if output else None)
        if options.dry_run:
            return work.estimate()
        drafts, ending = work.run()
        kept = [draft.row() for draft in drafts if not draft.flaw]
        rejected = [own.row() | {"reason": own.flaw, "detail": own.detail or ""} for own in drafts if own.flaw]
        if output:
            output.publish(partial(_save, dict(zip(names, (kept, rejected), strict=True))), finished=True)
    counts = Counter(draft.flaw for draft in drafts)
    return Funnel(
        made=len(drafts),
        kept=len(kept),
        rejected={reason: counts[reason] for reason in FUNNEL if counts[reason]},
        ending=ending,
        file=out and str(out),
        rejected_file=out and str(out.with_name(names[1])),
        **work.account.figures(),
        **({} if out else {"rows": kept, "rejected_rows": rejected}),
    )


def _save(contents: dict[str, list[dict[str, Any]]], folder: Path) -> None:
    for name, rows in contents.items():
        with (folder / name).open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(map(json_line, rows))


def _check(options: SynthesisOptions) -> None:
    invents = options.seed_tasks is not None or options.topics is not None
    revises, models = options.principles is not None, (options.teacher, options.student, options.judge)
    faults = {
        "Give --data with prompts, --seed-tasks or --topics.": options.data is None and not invents,
        "--teacher is needed. It is the model that writes.": options.teacher is None
        and (invents or revises or options.instruction),
        "--count is needed. It is the number of rows to keep.": invents and not options.count,
        "--principles needs a --student, whose drafts the teacher revises.": revises and options.student is None,
        "--principles revises answers, and --topics makes none. Leave one out.": revises and options.topics is not None,
        "--out must name a .jsonl file.": options.out and options.out.suffix.lower() != ".jsonl",
        "--out is a file that this run reads. Choose another.": options.out
        and any(
            isinstance(own, str | Path) and Path(own).expanduser().resolve() == options.out.resolve()
            for own in (options.data, options.seed_tasks, options.eval_data)
        ),
    }
    refuse_any(faults)
    holds = {
        case.WITH_API: any(map(Endpoint.of, models)),
        case.WITH_TEACHER: options.teacher is not None,
        case.WITH_JUDGE: options.judge is not None,
        case.WITH_DATA: not invents,
        case.WITH_TOPICS: options.topics is not None,
        case.WITH_PRINCIPLES: revises,
    }
    options.refuse_idle(case.holding(holds))


class _Work:
    """Making one reads every file before it loads a model."""

    def __init__(self, options: SynthesisOptions, ledger: Path | None) -> None:
        self.options, self.account = options, Account(options, options.cache_folder(), ledger)
        self._local: dict[int | str, LocalChat] = {}
        held = [] if options.eval_data is None else reading.evaluation_texts(options.eval_data)
        self.filters = Filters(options.skip_filters, held, specs.function(options.checker, "checker"))
        principles = None if options.principles is None else reading.items(options.principles, "principles")
        self.source = self._source()
        self.count = options.count or len(getattr(self.source, "drafts", ()))
        self.writer: Answering | None = None
        if options.teacher is not None:
            usual = (ANSWER_TOKENS, 0.0) if options.topics is None else (TEXT_TOKENS, TEXT_TEMPERATURE)
            settings = self._chat("teacher"), self._like(*usual), options.skip_filters
            self.writer = Revising(*settings, self._chat("student"), principles) if principles else Answering(*settings)
        self.judge: ApiClassifier | LocalClassifier | None = None
        self._scores: CachedTeacher | None = None
        if isinstance(chat := options.judge is not None and self._chat("judge"), ApiChat):
            self.judge = ApiClassifier(chat, judging.QUESTION, options.max_new_tokens)
        elif isinstance(chat, LocalChat):
            self.judge = LocalClassifier(chat.teacher.model, judging.QUESTION)

    def _like(self, max_tokens: int, temperature: float) -> Request:
        given = self.options.sampling_temperature
        return Request((), self.options.max_new_tokens or max_tokens, temperature if given is None else given)

    def _chat(self, option: str) -> Chat:
        options, given = self.options, getattr(self.options, option)
        if endpoint := Endpoint.of(given):
            chat = self.account.chat(endpoint)
            chat.keeps_cut_off = option == "student" or bool({"cut-off", "refused"} & {*options.skip_filters})
            return chat
        if (key := given if isinstance(given, str) else id(given)) not in self._local:
            named = Named.of(given, option)
            if named.task is not None and not named.is_chat:
                raise TuteeError(f"{named.name} writes no text, so it cannot be the {option}. Give a chat model.")
            teacher = LanguageTeacher(
                partial(open_model, named, named.task or case.CAUSAL, options), options.cache_folder()
            )
            self._local[key] = LocalChat(teacher, options.teacher_precision)
        return self._local[key]

    def _source(self) -> Source:
        options = self.options
        reader = TextReader(
            options.prompt_column, options.completion_column, None, None, options.instruction, "prompts"
        )
        if options.teacher is None:
            return reading.finished_rows(reader, options.data, options.skip_filters)
        method = (
            "revision" if options.principles is not None else "answer" if options.data is not None else "self-instruct"
        )
        origin = {"method": method, "teacher": specs.display_name(options.teacher, options.teacher)}
        if options.topics is not None:
            return Textbook(
                reading.items(options.topics, "topics"), options.styles or ["textbook"], origin, options.seed
            )
        if options.data is not None:
            return reading.prompts(reader, options.data, origin, options.seed)
        seeds = reading.seed_tasks(options.seed_tasks)
        return SelfInstruct(
            self._chat("teacher"), seeds, self._like(ANSWER_TOKENS, TASK_TEMPERATURE), origin, options.seed
        )

    def estimate(self) -> Estimate:
        """As if the filters rejected nothing."""
        source, asked = self.source, []
        if isinstance(source, SelfInstruct):
            asked.append((source.teacher, [source.request(number) for number in range(-(-self.count // ASKED))]))
            drafts = source.stand_ins(self.count)
        else:
            drafts = source.more(self.count)
        self.filters.check_prompts(drafts)
        drafts = [draft for draft in drafts if not draft.flaw]
        asked += self.writer.expected(drafts) if self.writer else []
        if isinstance(self.judge, ApiClassifier):
            for number, draft in enumerate(drafts if self.writer else ()):
                draft.text = f"{number}" + "word" * (self.writer.like.max_tokens // 2 if self.writer else 0)
            asked.append((self.judge.chat, self.judge.requests(judging.shown(drafts))))
        return self.account.estimate(chat.estimate(own) for chat, own in asked if isinstance(chat, ApiChat))

    def _round(self, made: int, kept: int) -> int:
        """Enough for the count at the yield so far, and no more than the budget can take through all steps."""
        needed = (self.count - kept) * min(4, (made + 1) / (kept + 1)) if self.source.endless else self.count - kept
        most = max(FIRST_ROUND, 4 * kept) if self.source.endless else MOST_ROUND
        steps = isinstance(self.source, SelfInstruct) + 2 * isinstance(self.writer, Revising) + bool(self.judge)
        affordable = self.account.budget.requests_left() / (1 + steps) if steps else most
        return int(min(max(LEAST_ROUND * self.source.endless, needed), most, MOST_ROUND, max(LEAST_ROUND, affordable)))

    def run(self) -> tuple[list[Draft], str]:
        """All drafts, and why they are fewer than were asked for."""
        drafts: list[Draft] = []
        kept = barren = 0
        while kept < self.count and (new := self.source.more(self._round(len(drafts), kept))):
            self._write(new)
            for draft in new:
                draft.reject(SURPLUS if kept == self.count else None)
                kept, barren = kept + (not draft.flaw), barren + 1 if draft.flaw else 0
            drafts += new
            if self.source.endless:
                progress.say(f"Kept {kept:,} of {counted(len(drafts), 'row')}.")
            if self.account.budget.exhausted:
                break
            if self.source.endless and barren >= BARREN_ROWS and kept < self.count:
                short = f"so this ends at {kept:,} of {counted(self.count, 'row')}"
                return drafts, f"The teacher yields nothing new: the last {barren} were all rejected, {short}."
        return (
            drafts,
            "The budget is spent. With --overwrite, the same command spends as much again on the rest."
            * self.account.budget.exhausted,
        )

    def _write(self, drafts: list[Draft]) -> None:
        self.filters.check_prompts(drafts)
        if self.writer:
            self.writer.write([draft for draft in drafts if not draft.flaw])
        self.filters.check(drafts)
        if self.judge and (passed := [draft for draft in drafts if not draft.flaw]):
            options, texts = self.options, judging.shown(passed)
            flaws = self.judge.flaws(texts) if isinstance(self.judge, ApiClassifier) else [None] * len(passed)
            scores = self._scores = self._scores or CachedTeacher(
                self.judge, options.cache_folder(), options.teacher_precision, texts, texts.keys()
            )
            judging.judge(passed, flaws, lambda shown: scores.logits(shown, shown.keys()), options.min_score)
