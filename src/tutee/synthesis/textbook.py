"""Texts for pre-training, as for the Phi models: prompts that vary over topic, reader and form."""

import ast
import random
import re
import warnings
from collections.abc import Sequence
from operator import add, mul, sub, truediv
from typing import Any

from tutee.synthesis.drafts import Draft
from tutee.teachers.chat import said

READERS = ("children of ten", "secondary-school pupils", "first-year students", "curious adults", "practitioners")
FORMS = {
    "textbook": (
        "Begin with a definition, and then give one concrete example.",
        "Begin with an everyday situation, and explain the idea behind it.",
        "Explain how it works, step by step.",
        "Explain a common misunderstanding, and what is true instead.",
        "Explain why it matters, with an example.",
        "Compare it with a related idea.",
    ),
    "code": (
        "The function works on a list.",
        "The function works on a string.",
        "The function returns a dictionary.",
        "The function returns True or False.",
        "The function computes a number.",
    ),
    "maths": tuple(
        f"It takes place {place}."
        for place in (
            "in a shop",
            "on a farm",
            "in a kitchen",
            "on a journey",
            "at a school",
            "at a match",
            "in a workshop",
        )
    ),
}
PROMPTS = {
    "textbook": "Write a passage of a textbook about {topic}, for {reader}. {form} "
    "Write two short paragraphs of plain prose, without a title, lists or remarks about the passage.",
    "code": "Write one short Python exercise about {topic}, for {reader}, and solve it. {form} Use this form:\n"
    "Exercise: the task, in one sentence\nSolution: one short function with a docstring, in a code block",
    "maths": "Write one short word problem about {topic}, for {reader}, and solve it. {form} "
    "It must give every number that is needed. Use this form:\n"
    "Problem: the problem, with numbers\nSolution: the calculation, step by step\nAnswer: the result",
}


OPERATIONS = {"+": add, "-": sub, "*": mul, "×": mul, "x": mul, "/": truediv, "÷": truediv}
_NUMBER = r"\$?(\d{1,15}(?:,\d{3}){0,4}(?:\.\d{1,9})?)"
SUM = re.compile(rf"(?:^|(?<=:)|(?<=\bis)) *{_NUMBER} ([-+*×x/÷]) {_NUMBER} = {_NUMBER}(?=\.?$|\. )", re.MULTILINE)


class Textbook:
    endless = True

    def __init__(self, topics: Sequence[str], styles: Sequence[str], origin: dict[str, Any], seed: int) -> None:
        self.topics, self.styles, self.origin, self.seed, self._made = topics, styles, origin, seed, 0

    def more(self, wanted: int) -> list[Draft]:
        self._made += wanted
        return list(map(self._draft, range(self._made - wanted, self._made)))

    def _draft(self, number: int) -> Draft:
        draw, (lap, place) = random.Random(f"{self.seed} {number}"), divmod(number, len(self.topics))
        style = self.styles[(lap + place) % len(self.styles)]
        topic, reader = self.topics[place], draw.choice(READERS)
        prompt = PROMPTS[style].format(topic=topic, reader=reader, form=draw.choice(FORMS[style]))
        origin = self.origin | {"method": style, "source": topic, "reader": reader}
        return Draft(said(prompt), origin, is_document=True, draw=self.seed << 32 | number)


def _wrong_sum(text: str) -> str | None:
    """A single operation that stands alone after a word or at a line's start, and is off by more than rounding."""
    for found in SUM.finditer(text):
        first, second, result = (float(found[part].replace(",", "")) for part in (1, 3, 4))
        right = OPERATIONS[found[2]](first, second) if second else result
        if abs(right - result) > 10.0 ** -len(found[4].partition(".")[2]) * (
            1 if found[2] in "/÷" or "." in found[0] else 0.5
        ):
            return f"{found[0].strip(' :')} is wrong"
    return None


def fault(style: str, text: str) -> str | None:
    """What shows that a text is not of its style. Code is parsed, never run."""
    if style == "maths":
        solved = re.search(r"(?is)^\D*\d.*?\b(solution|answer)\b\D*\d", text)
        return _wrong_sum(text) if solved else "it has no problem with a solution"
    if style != "code":
        return None
    blocks = re.findall(r"(?s)```(?:python3?|py)?[ \t]*\n(.*?)```", text)
    if not any("def " in block for block in blocks):
        return "it has no function in a code block"
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(next(block for block in blocks if "def " in block))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return "its code is not valid Python"
    return None
