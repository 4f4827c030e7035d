"""What a language model's data says, whatever its columns: dialogues, or documents of raw text."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tutee import files
from tutee.data.columns import LABEL_NAMES, TEXT_NAMES, Columns
from tutee.data.delimited import plain_name
from tutee.data.read import Reader
from tutee.data.source import Source
from tutee.errors import TuteeError, listed, shorten

MESSAGES = (("messages",), ("conversations", "conversation"))
PROMPTS = (("prompt",), ("instruction",), ("question", "problem", "query"), ("source", "src", "input", "inputs"))
COMPLETIONS = (
    ("completion",),
    ("output", "response", "answer", "target", "targets", "tgt"),
    ("solution", "summary", "highlights", "translation", "text_pair"),
)
DOCUMENTS = (("text",), ("article", "dialogue", *TEXT_NAMES[1]))
CONTEXTS, SYSTEMS = (("input",), ("context",)), (("system", "system_prompt"),)
NO_HEAD = (
    "It knows no classes, so it cannot teach them. Fine-tune it first, or give it as the --student of --teacher ema, "
    "which learns from your labels and your unlabelled rows. --task masked-lm distils it as a language model."
)
PROMPT_FILES = "prompt|question|instruction"
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
}
DOCUMENT_CHARACTERS, MAX_CHARACTERS = 1 << 16, 1 << 24


class Turn(NamedTuple):
    role: str
    text: str


class Dialogue(NamedTuple):
    place: str
    turns: list[Turn]
    """Empty for a row without a prompt. The last is the assistant's only if the row has an answer."""
    given: int = 0
    """The turns that were given as the prompt, and are not supervised whoever speaks."""
    group: str | None = None

    @property
    def answer(self) -> str | None:
        return self.turns[-1].text if self.turns and self.turns[-1].role == "assistant" else None

    @property
    def prompt(self) -> list[Turn]:
        return self.turns if self.answer is None else self.turns[:-1]


class Document(NamedTuple):
    place: str
    text: str
    ends: bool = True
    """False for a stretch of a text file that the next one continues."""
    group: str | None = None


@dataclass(frozen=True)
class TextReader:
    prompt_column: str | None = None
    completion_column: str | None = None
    text_column: str | None = None
    group_column: str | None = None
    instruction: str | None = None
    texts_are: str = "documents"
    """What a lone column of texts holds: "documents" or "prompts". With "only documents" all rows must be such."""
    refuse_labels: bool = False
    open_chats: bool = True
    """A chat that ends with the user is a prompt. Else its earlier answers are what it teaches."""
    note: Callable[[str], None] | None = None

    def read(self, given: Any, option: str) -> Iterator[Dialogue | Document]:
        """A large text, JSON Lines or Parquet file is read part by part."""
        path = Path(given).expanduser() if isinstance(given, str | os.PathLike) else None
        if path and self.texts_are == "documents" and not self.text_column and re.search(PROMPT_FILES, path.stem, re.I):
            yield from replace(self, texts_are="prompts").read(given, option)
            return
        if path and path.suffix.lower() == ".txt" and self.texts_are != "prompts" and not self.prompt_column:
            for line, text in files.read_parts(path, DOCUMENT_CHARACTERS, whole_lines=False):
                yield Document(f"{path}, line {line}", text, ends=False)
            yield Document(str(path), "")
            return
        for number, source in enumerate(self.sources(given, option)):
            if self.note and not number and isinstance(frame := source.content, pd.DataFrame) and source.labels is None:
                found = self._columns(frame, source.name)
                others = Columns(frame, source.name).unused(found.values(), 2)
                if others and "prompt" in found and found["completion"] is None:
                    self.note(
                        f"{source.name}: does not use the column {listed(others)}; --completion-column names the "
                        f"answers."
                    )
            yield from self.rows(source)

    def sources(self, given: Any, option: str) -> Iterator[Source]:
        named = (self.prompt_column, self.completion_column, self.text_column, self.group_column)
        usual = {name for groups in (MESSAGES, PROMPTS, COMPLETIONS, DOCUMENTS) for group in groups for name in group}
        return map(
            _with_translations, Reader(usual | {plain_name(name) for name in named if name}).parts(given, option)
        )

    def _columns(self, frame: pd.DataFrame, name: str) -> dict[str, Any]:
        """The column for each part of a row."""
        columns = Columns(frame, name)

        def chosen(option: str, usual: Sequence[Sequence[str]], *taken: Any) -> Any:
            wanted = getattr(self, option)
            return columns.require(wanted, option) if wanted else columns.usual(usual, option, taken)

        found = {"group": chosen("group_column", ())}
        raw = self.text_column or self.texts_are == "only documents"
        if not (raw or self.prompt_column) and (messages := columns.usual(MESSAGES, "prompt_column")) is not None:
            return found | {"messages": messages}
        prompt = None if raw else chosen("prompt_column", PROMPTS, self.completion_column)
        completion = None if raw else chosen("completion_column", COMPLETIONS, prompt)
        if prompt is not None and not self.prompt_column:
            text = columns.usual(DOCUMENTS[:1] if completion else DOCUMENTS, "text_column", [prompt])
            if text is not None and plain_name(prompt) in ("source", "src"):  # it says where the text is from
                prompt = None
            elif text is not None and completion is None and plain_name(text) in ("text", "content"):
                raise TuteeError(
                    f"{name} has the columns {prompt} and {text}. Give --completion-column {text} if that is the "
                    f"answer, --text-column {text} if it is raw text, or --prompt-column {prompt} to leave it out."
                )
        if prompt is None:
            if (prompt := chosen("text_column", DOCUMENTS, completion)) is None:
                raise TuteeError(
                    f"{name} has no column of messages, prompts or texts. It has: {listed(frame.columns)}. "
                    "Choose with --prompt-column and --completion-column, or with --text-column for raw text."
                )
            if self.refuse_labels and (label := columns.usual(LABEL_NAMES[:1], "label_column")) is not None:
                if self.texts_are == "only documents":
                    raise TuteeError(
                        f"{name} has the column {label}, but the teacher is a masked language model. {NO_HEAD}"
                    )
                raise TuteeError(
                    f"{name} has the column {label}, but the teacher is a language model, not a trained classifier. "
                    "Name the classes with --labels a,b,c, or give --task to distil the language model on the texts."
                )
            if completion is None and self.texts_are != "prompts":
                return found | {"document": prompt}
        is_task = plain_name(prompt) in ("instruction", "question")
        context = columns.usual(CONTEXTS, "prompt_column", [completion]) if is_task else None
        system = columns.usual(SYSTEMS, "prompt_column", [prompt, completion])
        return found | {"prompt": prompt, "context": context, "completion": completion, "system": system}

    def rows(self, source: Source) -> Iterator[Dialogue | Document]:
        if not isinstance(frame := source.content, pd.DataFrame):
            raise TuteeError(f"{source.name} holds numbers. A language model needs texts, prompts or messages.")
        if source.labels is not None:
            frame = frame.assign(completion=source.labels)
        names = {part: name for part, name in self._columns(frame, source.name).items() if name is not None}
        for row, values in enumerate(zip(*(frame[name].tolist() for name in names.values()), strict=True)):
            cells, place = dict(zip(names, values, strict=True)), source.place(row)
            group = _text(cells.get("group"), place) or None
            if "document" in cells:
                yield Document(place, _text(cells["document"], place), group=group)
                continue
            if "messages" in cells:
                turns = _turns(_parsed(cells["messages"], place), "user", place)
                roles = [turn.role for turn in turns]
                given = roles.index("user") if "user" in roles else 0  # a greeting answers nothing
                if not self.open_chats and "assistant" in roles[given:]:
                    turns = turns[: len(roles) - roles[::-1].index("assistant")]
            else:
                turns = _turns(cells["prompt"], "user", place)
                if context := _text(cells.get("context"), place).strip():
                    turns = [*turns[:-1], Turn("user", "\n\n".join([*(turn.text for turn in turns[-1:]), context]))]
                turns = _turns(cells.get("system"), "system", place) + turns
                turns, given = turns + _turns(cells.get("completion"), "assistant", place), len(turns)
            yield Dialogue(place, self._instructed(turns), given, group)

    def _instructed(self, turns: list[Turn]) -> list[Turn]:
        first = next((index for index, turn in enumerate(turns) if turn.role == "user"), None)
        if first is None:
            return []
        if prefix := self.instruction:
            gap = "" if prefix[-1].isspace() else " " if prefix.endswith(":") else "\n\n"
            turns[first] = Turn("user", prefix + gap + turns[first].text)
        return turns


def _with_translations(source: Source) -> Source:
    """The hub's usual layout, {"translation": {"en": ..., "de": ...}}, gets a column for each language."""
    frame = source.content
    if isinstance(frame, pd.DataFrame) and isinstance(next(iter(frame.get("translation", ())), None), Mapping):
        languages = pd.DataFrame([cell if isinstance(cell, Mapping) else {} for cell in frame["translation"]])
        source.content = pd.concat([frame.drop(columns="translation"), languages], axis=1)
    return source


def _text(cell: Any, place: str) -> str:
    if isinstance(cell, list | np.ndarray | Mapping):
        raise TuteeError(f"{place} holds {shorten(repr(cell))} where a text belongs. Choose another column.")
    if not isinstance(cell, str):
        whole = isinstance(cell, float) and cell.is_integer()
        return "" if pd.isna(cell) else str(int(cell) if whole else cell)
    if len(cell) > MAX_CHARACTERS:
        raise TuteeError(f"{place} holds a text of more than {MAX_CHARACTERS:,} characters. Split it.")
    return files.encodable(cell)


def _parsed(cell: Any, place: str) -> Any:
    """In a CSV file, messages are JSON."""
    try:
        return json.loads(cell) if isinstance(cell, str) and cell.strip() else cell
    except (ValueError, RecursionError):
        raise TuteeError(
            f"{place}: the messages are not a JSON list. For plain prompts give --prompt-column."
        ) from None


def _turns(cell: Any, role: str, place: str) -> list[Turn]:
    """A text as one turn of `role`, or a list of messages. Empty ones are dropped."""
    if isinstance(cell, list | np.ndarray):
        turns = [_turn(message, place) for message in cell]
    else:
        turns = [Turn(role, _text(cell, place))]
    return [turn for turn in turns if turn.text.strip()]


def _turn(message: Any, place: str) -> Turn:
    if not isinstance(message, Mapping) or not message.keys() & {"content", "value", "tool_calls"}:
        raise TuteeError(f"{place}: {shorten(repr(message))} is not a message. Each needs a role and a content.")
    speaker = message.get("role") or message.get("from")
    calls = message.get("tool_calls")
    if (role := ROLES.get(plain_name(speaker))) is None or (calls is not None and len(calls)):
        what = "tool calls" if role else f"the role {shorten(repr(speaker))}"
        raise TuteeError(f"{place} has a message with {what}. Tutee reads the texts of system, user and assistant.")
    content = message.get("value") if message.get("content") is None else message["content"]
    if isinstance(content, list | np.ndarray) and all(isinstance(p, Mapping) and p.get("text") for p in content):
        content = "".join(part["text"] for part in content)
    return Turn(role, _text(content, place))
