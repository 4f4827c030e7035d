"""A local language model in the place of an API."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tutee import files
from tutee.models.dialect import Dialect
from tutee.models.generation import Decoding, room_for
from tutee.teachers.chat import CUT_OFF, ENDED, REJECTED, Chat, Reply, Request, said
from tutee.teachers.language import LanguageTeacher

SAMPLE = (
    "Why is the sky blue?",
    "Air scatters short waves more than long ones, so blue light reaches us from all sides.",
)


class LocalChat(Chat):
    def __init__(self, teacher: LanguageTeacher, precision: str) -> None:
        self.teacher, self.name = teacher, teacher.name
        with files.writing(teacher.root):
            teacher.root.mkdir(parents=True, exist_ok=True)
        self.dialect = dialect = Dialect(teacher.model)
        sample = dialect.example([dialect.prompt(said(SAMPLE[0]), self.name)], [dialect.answer(SAMPLE[1])])
        teacher.settle(precision, [sample], None)

    def ask(self, requests: Sequence[Request]) -> list[Reply]:
        dialect, alike = self.dialect, defaultdict[Decoding, dict[int, np.ndarray]](dict)
        replies = [Reply(f"the prompt is too long for {self.name}", REJECTED)] * len(requests)
        for index, request in enumerate(requests):
            prompt = dialect.prompt(request.turns, "A prompt")
            if len(room_for(dialect, prompt, request.max_tokens)[0]) == len(prompt):
                alike[Decoding(request.max_tokens, request.temperature)][index] = prompt
        for decoding, prompts in alike.items():
            draws = [requests[index].draw for index in prompts]
            answers = self.teacher.answers(dialect, list(prompts.values()), decoding, 0, draws=draws)
            for index, ids in zip(prompts, answers, strict=True):
                replies[index] = Reply(dialect.answer_text(ids), ENDED if dialect.ended(ids) else CUT_OFF)
        return replies
