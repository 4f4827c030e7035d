"""Which layer of the student is matched with which of the teacher's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tutee.errors import TuteeError, choice_hint, listed, nearest
from tutee.models.taps import Outline, Tap
from tutee.options import FEATURES


class LayerPair(NamedTuple):
    kind: str
    student: Tap
    teacher: Tap

    def __str__(self) -> str:
        return f"{self.kind}:{self.student.path}={self.teacher.path}"


def pair_layers(
    wishes: Sequence[str], student: Outline, teacher: Outline, text: bool, aligned: bool
) -> list[LayerPair]:
    """Each wish is a kind, or `kind:student.layer=teacher.layer`. `aligned` models read the same tokens."""
    pairs = []
    for wish in wishes:
        kind, _, named = wish.partition(":")
        if kind not in FEATURES:
            hint = choice_hint(kind, FEATURES)
            raise TuteeError(f"--features has no kind {kind}. {hint}")
        inside = kind == "relations" or (kind == "attention" and text)
        if inside and text and not aligned:
            raise TuteeError(f"--features {kind} compares tokens, and the models read different ones. Use hidden.")
        own, _, theirs = named.partition("=")
        for paths in [(own, theirs or own)] if named else _chosen(kind, student, teacher):
            sides = zip(paths, (student, teacher), ("student", "teacher"), strict=True)
            shapes = [_shape(path, outline, who, kind, inside) for path, outline, who in sides]
            if kind == "attention" and min(map(len, shapes)) < 3:
                raise TuteeError(
                    "--features attention needs maps or tokens, and these layers give vectors. Use fitnet."
                )
            if inside and shapes[0][1] != shapes[1][1]:
                counts = f"the student has {shapes[0][1]} and the teacher {shapes[1][1]}"
                raise TuteeError(f"--features {kind} compares tokens, of which {counts}. Use hidden.")
            pairs.append(LayerPair(kind, Tap(paths[0], inside), Tap(paths[1], inside)))
    return list(dict.fromkeys(pairs))


def _chosen(kind: str, student: Outline, teacher: Outline) -> list[tuple[str, str]]:
    for who, outline in (("student", student), ("teacher", teacher)):
        if not outline.blocks:
            raise TuteeError(
                f"Tutee finds no inner layer in the {who}. Name two, as --features {kind}:STUDENT=TEACHER. "
                f"It has: {listed(outline.shapes, 30) or 'none'}."
            )
    own, theirs = student.blocks, teacher.blocks
    if kind == "fitnet":
        return [(own[(len(own) - 1) // 2], theirs[(len(theirs) - 1) // 2])]
    if kind == "relations":
        return [(own[-1], theirs[-1])]
    if len(student.shapes[own[0]]) == len(teacher.shapes[theirs[0]]) == 4:
        return list(zip(own[::-1][:3], theirs[::-1], strict=False))[::-1]  # the first maps are large, and say little
    count = min(len(own), len(theirs))
    evenly = ([blocks[math.ceil((n + 1) * len(blocks) / count) - 1] for n in range(count)] for blocks in (own, theirs))
    first = [(student.embeddings, teacher.embeddings)] if kind == "hidden" else []
    return [(a, b) for a, b in (*first, *zip(*evenly, strict=True)) if a and b]


def _shape(path: str, outline: Outline, who: str, kind: str, inside: bool) -> tuple[int, ...]:
    if path not in outline.shapes:
        guess = nearest(path, outline.shapes)
        candidates = listed(outline.blocks or outline.shapes, 40)
        raise TuteeError(
            f"The {who} runs no layer {path}.{f' Did you mean {guess}?' * bool(guess)} Its blocks are: {candidates}."
        )
    if inside and path not in outline.attending:
        raise TuteeError(
            f"--features {kind} reads queries and keys, and the {who}'s {path} does not call "
            "scaled_dot_product_attention. Use hidden."
        )
    return outline.shapes[path]
