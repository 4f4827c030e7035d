"""Which form of a language teacher's targets is cached. The disk decides where they are kept, never what is learnt."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tutee import processes
from tutee.data.examples import Example
from tutee.objectives.token_targets import Mix
from tutee.teachers.targets import DRAWS, Form
from tutee.workflows.language.lesson import Rows
from tutee.workflows.language.scene import LanguageScene


class Cached(NamedTuple):
    mix: Mix
    name: str | None
    """For `teacher_cache`."""
    whole: bool
    """The teacher has nothing left to compute."""


def fill_cache(scene: LanguageScene, mix: Mix, rows: Rows, choice: str | None) -> Cached:
    """In the first form that fits. Sampled targets serve only the forward KL."""
    teacher, corpus, unused = scene.teacher, scene.corpus, not (mix.teacher_weight or mix.cosine_weight)
    assert teacher
    if unused or not teacher.stores or not len(rows.train):
        return Cached(mix, choice, unused)

    def examples(part: np.ndarray) -> Iterator[Example]:
        return (corpus.pair(corpus.rows[index]).teacher for index in part)

    forms = {"exact": mix.form}
    if scene.shared and mix.loss == "forward-kl" and not mix.cosine_weight:
        forms["sampled"] = Form(DRAWS, mix.temperature)
    room = teacher.room() - teacher.missing_bytes(examples(rows.validation), mix.form)
    needs = {
        name: teacher.missing_bytes(examples(rows.train), form)
        for name, form in forms.items()
        if choice in (name, "auto", None)
    }
    room, needs = processes.agreed((room, needs))
    first, fitting = next(iter(needs)), next((name for name, need in needs.items() if not need or need <= room), None)
    if fitting != first:
        sizes = f"needs {needs[first] / 1e6:,.1f} MB and may take {max(0, room) / 1e6:,.1f} MB"
        instead = "sampled targets are cached" if fitting else "the teacher runs at every step"
        scene.notes.add(f"The {first} cache {sizes}, so {instead}.")
    mix = replace(mix, form=forms[fitting or first])
    parts = ((rows.train, mix.form), (rows.validation, mix.exact.form)) if fitting else ()
    filled = [teacher.fill(examples(part), len(part), form) for part, form in parts]
    return Cached(mix, fitting or first, bool(fitting) and all(filled))
