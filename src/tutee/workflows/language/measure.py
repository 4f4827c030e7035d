"""Language models side by side: likelihoods, answers, speed and size."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee import processes, progress
from tutee.data.examples import NOTHING, Pair
from tutee.errors import NotFiniteError
from tutee.losses import Head, forward_kl, hard_term
from tutee.losses.fused import map_logits
from tutee.models.generation import Decoding, generate, inferring
from tutee.models.language import LanguageModel
from tutee.models.latency import median_ms
from tutee.models.memory import within_memory
from tutee.objectives.token_targets import joined, surprise
from tutee.options import MASKED, TEXT_METRICS
from tutee.tallies import Tally, difference, perplexity, ratio
from tutee.tasks.language import Row
from tutee.teachers.targets import LIKELIHOODS
from tutee.text_metrics import answer_tallies
from tutee.workflows.language.scene import LanguageScene
from tutee.workflows.measure import compared

USUAL_GENERATIONS, SHOWN_ANSWERS, SHOWN_CONTINUATIONS = 32, 8, 3
TIMED_TOKENS, CONTINUED_TOKENS = 16, 48
ROWS_AT_ONCE = 128

Tallies = dict[str, dict[str, Tally]]
"""By the model's role and the metric."""


def _in_fp32(head: Head) -> Head:
    """Logits rounded to bf16 would add to every model's perplexity."""
    return head if head.weight is None else replace(head, weight=head.weight.float())


def _by_row(values: Tensor, examples: Sequence[Any]) -> np.ndarray:
    rows = values.cpu().double().split([len(example.labels) for example in examples])
    return torch.stack([row.sum(0) for row in rows]).numpy()


@torch.no_grad()
def _sums(scene: LanguageScene, pairs: Sequence[Pair], model: LanguageModel) -> np.ndarray:
    """For each row: the model's nats and the teacher's, the KL from the teacher, and the tokens that agree."""
    sums, teacher = np.zeros((len(pairs), 4)), scene.teacher
    own_head, their_head = _in_fp32(model.head), _in_fp32(teacher.head) if teacher else Head(None)

    def score(group: np.ndarray) -> None:
        own, theirs = [pairs[index].student for index in group], [pairs[index].teacher for index in group]
        labels, targets = joined([e.labels for e in own], model.device), teacher and teacher.targets(theirs, scene.form)
        with model.arithmetic.active():
            student = (model(own).states, own_head)

        def side_by_side(logits: Tensor, other: Tensor, at: slice, labels: Tensor = labels) -> Tensor:
            nats = [hard_term(side, labels[at]) for side in (logits, other)]
            return torch.stack([*nats, forward_kl(logits, other), logits.argmax(-1) == other.argmax(-1)], 1)

        with replace(model.arithmetic, precision="fp32").active():
            if targets and scene.form.name != LIKELIHOODS:
                sums[group] = _by_row(map_logits(side_by_side, student, (targets.values, their_head)), own)
                return
            sums[group, 0] = _by_row(map_logits(surprise(labels), student), own)
        if targets:
            sums[group, 1] = -_by_row(targets.values[:, 0], theirs)

    list(within_memory(model.passes([pair.student for pair in pairs]), score))
    if not np.isfinite(sums).all():
        raise NotFiniteError(f"{model.name} gives NaN or infinity.")
    return sums


def likelihoods(scene: LanguageScene, rows: np.ndarray, models: Mapping[str, LanguageModel]) -> Tallies:
    corpus, counts, sums = scene.corpus, [], dict[str, list[np.ndarray]]()
    with progress.bar("Scoring", len(rows)) as advance:
        for start in range(0, len(rows), ROWS_AT_ONCE):
            pairs = corpus.pairs(rows[start : start + ROWS_AT_ONCE])
            if scene.teacher and scene.teacher.stores:
                scene.teacher.fill((pair.teacher for pair in pairs), len(pairs), scene.form)
            for own, theirs, *_ in pairs:
                texts = corpus.student.text(own.labels), corpus.teacher.text(theirs.labels)
                sizes = [len(text.encode()) for text in texts]
                counts.append([len(own.labels), len(theirs.labels), sizes[0], sizes[not scene.shared]])
            for role, model in models.items():
                sums.setdefault(role, []).append(_sums(scene, pairs, model))
            advance(len(pairs))
    tokens, their_tokens, size, their_size = np.array(counts).T
    tallies: Tallies = {}
    for role, parts in sums.items():
        nats, their_nats, kl, agreeing = np.concatenate(parts).T
        tallies[role] = {"perplexity": perplexity(nats, tokens), "bits-per-byte": ratio(nats / math.log(2), size)}
        if scene.teacher:
            theirs_ = {"perplexity": perplexity(their_nats, their_tokens)}
            tallies["teacher"] = theirs_ | {"bits-per-byte": ratio(their_nats / math.log(2), their_size)}
        if scene.teacher and scene.shared:
            tallies[role] |= {"kl": ratio(kl, tokens), "agreement": ratio(agreeing, tokens)}
    return tallies


def bits_per_byte(scene: LanguageScene, rows: np.ndarray, student: LanguageModel) -> tuple[float, float]:
    """The teacher's and the student's."""
    tallies = likelihoods(scene, rows, {"student": student})
    return tallies["teacher"]["bits-per-byte"].score, tallies["student"]["bits-per-byte"].score


def latencies(scene: LanguageScene, row: Row, models: Mapping[str, LanguageModel]) -> dict[str, float]:
    """Milliseconds for one row, all in the first model's precision: to write some tokens, or to fill in its masks."""
    corpus, arithmetic = scene.corpus, next(iter(models.values())).arithmetic

    def call(role: str, model: LanguageModel) -> Callable[[], Any]:
        side = role == "teacher"
        if scene.kind == MASKED:
            return lambda: model.head(model([corpus.pair(row)[side]]).states).cpu()
        prompts, decoding = [scene.prompts_of(row)[side]], Decoding(TIMED_TOKENS, stops=False)
        return lambda: list(generate(model, corpus.teacher if side else corpus.student, prompts, decoding))

    with ExitStack() as undo:
        for model in models.values():
            undo.callback(setattr, model, "arithmetic", model.arithmetic)
            model.arithmetic = arithmetic
            undo.enter_context(inferring(model))
        return dict(zip(models, median_ms([call(*pair) for pair in models.items()], min_rounds=3), strict=True))


class Written(NamedTuple):
    texts: list[str]
    unfinished: int


def _answers(scene: LanguageScene, rows: Sequence[Row], models: Mapping[str, LanguageModel]) -> dict[str, Written]:
    """Each model's greedy answers."""
    corpus, (own, theirs) = scene.corpus, zip(*map(scene.prompts_of, rows), strict=True)
    decoding = scene.decoding if len(rows[0].prompt) else Decoding(CONTINUED_TOKENS)
    written = {"teacher": scene.teacher.answers(corpus.teacher, theirs, decoding, 0)} if scene.teacher else {}
    for role, model in models.items():
        written[role] = [NOTHING] * len(rows)
        with progress.bar(f"The {role} answers", len(rows)) as advance:
            for answer in generate(model, corpus.student, own, decoding):
                written[role][answer.row] = answer.ids
                advance(1)
    answers = {"teacher": Written([own.text.strip() for own in scene.remote.replies(rows)], 0)} if scene.remote else {}
    for role, ids in written.items():
        dialect = corpus.teacher if role == "teacher" else corpus.student
        answers[role] = Written(list(map(dialect.answer_text, ids)), len(ids) - sum(map(dialect.ended, ids)))
    return answers


def measure(
    scene: LanguageScene, rows: np.ndarray, models: Mapping[str, LanguageModel], metric: str, generations: int | None
) -> dict[str, Any]:
    """On the rows that have answers. If none has, the teacher's answers stand in."""
    corpus, teacher = scene.corpus, scene.teacher
    scored = rows[corpus.sizes[rows, 1] > 0]
    by_data = len(scored) > 0
    chosen = scored if by_data else rows
    tallies = likelihoods(
        scene, scored if by_data else scene.with_teacher_answers(rows, scene.decoding, 0, False), models
    )
    has_prompts = len(corpus.rows[chosen[0]].prompt) > 0
    if generations is None or (not generations and metric in TEXT_METRICS[2:]):
        generations = (
            len(chosen) if metric in TEXT_METRICS[2:] else USUAL_GENERATIONS if has_prompts else SHOWN_CONTINUATIONS
        )
    spread = chosen[np.argsort(corpus.identities[chosen], kind="stable")]
    read = [corpus.rows[index] for index in spread[: generations if scene.kind != MASKED else 0]]
    answers = _answers(scene, read, models) if read else {}
    if has_prompts and read:
        references = [row.reference or "" for row in read] if by_data else answers["teacher"].texts
        for role, own in answers.items():
            tallies[role] = tallies.get(role, {}) | answer_tallies(own.texts, references)
    everyone = ({"teacher": teacher.model} if teacher else {}) | dict(models)
    timed = latencies(scene, scene.typical(chosen), everyone)
    masked = scene.kind == MASKED
    costs = {role: _cost(model, timed[role], masked) for role, model in everyone.items()}
    costs |= {"teacher": scene.remote.figures(corpus, read, TIMED_TOKENS)} if scene.remote else {}

    return {
        "task": scene.kind,
        "metric": metric,
        "reference": "data" if by_data else "teacher",
        "shared_tokenizer": scene.shared,
        "models": {"teacher": None, "control": None}
        | {role: cost | _scores(tallies[role], metric, masked) for role, cost in costs.items()},
        "differences": {
            name: difference(tallies[first][metric], tallies[second][metric])
            for name, (first, second) in compared(costs).items()
            if everyone[first] is not everyone.get(second)
        },
        "samples": [
            {
                "place": row.place,
                "prompt": row.question or corpus.student.text(scene.prompts_of(row)[0]),
                "reference": row.reference,
                "answers": {role: own.texts[index] for role, own in answers.items()},
            }
            for index, row in enumerate(read[:SHOWN_ANSWERS])
        ],
        "rows": {
            "eval": len(rows),
            "scored": len(chosen),
            "generated": len(read) * has_prompts,
            "skipped": corpus.counts["skipped"],
            "truncated": corpus.counts["truncated"],
        },
        "unfinished": {role: own.unfinished for role, own in answers.items() if has_prompts},
        "blank": {role: sum(not text.strip() for text in own.texts) for role, own in answers.items() if has_prompts},
        "max_new_tokens": scene.decoding.max_new_tokens,
        "timed_in": next(iter(everyone.values())).arithmetic.precision,
        "teacher_rows_computed": _rows_computed(scene),
        "device": str(models["student"].device),
        "notes": scene.notes,
        **scene.account.figures(),
    }


def _rows_computed(scene: LanguageScene) -> int:
    own = scene.remote.computed if scene.remote else 0
    own += scene.teacher.computed + scene.teacher.generated if scene.teacher else 0
    return round(processes.summed([own])[0])


def _cost(model: LanguageModel, ms: float, masked: bool) -> dict[str, Any]:
    pace = None if masked else 1000 * TIMED_TOKENS / ms
    return {"name": model.name, "parameters": model.model.num_parameters(), "latency_ms": ms, "tokens_per_second": pace}


def _scores(tallies: dict[str, Tally], metric: str, masked: bool) -> dict[str, Any]:
    """A masked model gives no likelihood of a whole text, so no bits per byte."""
    shown = {name: tally for name, tally in tallies.items() if not (masked and name == "bits-per-byte")}
    intervals = {name: tally.interval() for name, tally in shown.items()}
    return {
        "score": tallies[metric].score,
        "interval": intervals[metric],
        "scores": {name: tally.score for name, tally in shown.items()},
        "intervals": intervals,
    }
