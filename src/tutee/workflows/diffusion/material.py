"""What a diffusion model learns on and is compared with: the user's images, tensors or prompts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_structure

from tutee.data.dialogues import Dialogue, TextReader
from tutee.data.images import Images
from tutee.data.inputs import Tensors, Texts, content_hash
from tutee.data.labels import ClassIndex, canonical
from tutee.data.read import Reader
from tutee.data.source import Source
from tutee.errors import TuteeError, counted
from tutee.models.hardware import sent
from tutee.models.pixels import Look, scaled_to
from tutee.options import TrainOptions
from tutee.tasks.diffusion import Diffusion, PixelPipeline, PlainDenoiser
from tutee.tasks.slices import Slices

COMPARED_ROWS, EVAL_SHARE = 2000, 0.2

Samples = Callable[[np.ndarray], Tensor]


@dataclass
class Material:
    subjects: np.ndarray
    """Of the training rows. Without `samples`, those that the teacher is to draw."""
    eval_subjects: np.ndarray
    digest: bytes = b""
    samples: Samples | None = None
    reference: Tensor | None = None
    """Real samples for the Fréchet distance."""
    notes: list[str] = field(default_factory=list)
    skipped: int = 0


def read(model: Diffusion, options: TrainOptions) -> Material:
    if isinstance(model, PixelPipeline):
        return _pixels(model, options)
    if options.data is None:
        wanted = "samples, whose shape it shows" if isinstance(model, PlainDenoiser) else "prompts"
        raise TuteeError(f"--data is needed. For {model.name} it holds {wanted}.")
    return _tensors(model, options) if isinstance(model, PlainDenoiser) else _prompts(options)


def _prompts(options: TrainOptions) -> Material:
    def distinct(given: Any, option: str) -> np.ndarray:
        rows = TextReader(options.prompt_column, texts_are="prompts").read(given, option)
        texts = np.array(
            list({row.prompt[-1].text.strip() for row in rows if isinstance(row, Dialogue) and row.turns}), object
        )
        return texts[np.argsort(Texts(texts[:, None]).keys())] if len(texts) else texts

    prompts = distinct(options.data, "data")
    held = (
        prompts[: int(np.clip(EVAL_SHARE * len(prompts), 1, 512))]
        if options.eval_data is None
        else distinct(options.eval_data, "eval_data")
    )
    prompts = prompts[~np.isin(Texts(prompts[:, None]).keys(), Texts(held[:, None]).keys())]
    if not len(prompts) or not len(held):
        raise TuteeError("There must be a prompt to train on, and another one to evaluate on.")
    return Material(prompts, held, content_hash(prompts.tolist()))


def _tensors(model: PlainDenoiser, options: TrainOptions) -> Material:
    def parts(given: Any, option: str) -> tuple[Tensor, Any]:
        x, condition = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        content = Reader(set()).read(x, option).content
        if not isinstance(content, Tensors) or not isinstance(x := content.tensors(), Tensor) or not x.isfinite().all():
            raise TuteeError(
                f"For a plain denoiser, {option} is one tensor of finite samples, or (samples, conditions)."
            )
        condition = dict(condition) if isinstance(condition, Mapping) else condition
        try:
            if condition is not None:
                condition = tree_map(torch.as_tensor, condition, is_leaf=lambda own: isinstance(own, list))
        except (TypeError, ValueError, RuntimeError):
            raise TuteeError(f"The conditions of {option} must be numbers: a tensor, or a dict of them.") from None
        if any(own is not None and own.shape[:1] != x.shape[:1] for own in tree_leaves(condition)):
            raise TuteeError(f"{option} has {counted(len(x), 'sample')}, and not as many conditions.")
        return x.float(), condition

    x, conditions = parts(options.data, "data")
    reference, theirs = (x, None) if options.eval_data is None else parts(options.eval_data, "eval_data")
    if theirs is not None and (conditions is None or tree_structure(theirs) != tree_structure(conditions)):
        raise TuteeError("The conditions of eval_data are not of the kind that those of data are.")
    if reference.shape[1:] != x.shape[1:]:
        raise TuteeError("The samples of data and eval_data differ in shape.")
    model.shape, model.conditions = tuple(x.shape[1:]), conditions
    compared = np.random.default_rng(0).permutation(len(reference))[:COMPARED_ROWS]
    if theirs is not None:
        model.conditions = tree_map(lambda first, second: torch.cat([first, second]), conditions, theirs)
    held = compared % len(x) if theirs is None else len(x) + compared
    return Material(
        np.arange(len(x)),
        held,
        content_hash([x, conditions]),
        lambda rows: sent(x[rows], model.device),
        reference[compared],
    )


def _pixels(model: PixelPipeline, options: TrainOptions) -> Material:
    classes = np.arange(model.classes or 1)
    material = Material(classes, classes)
    for option in (option for option in ("data", "eval_data") if getattr(options, option) is not None):
        source = Reader({"image", "label"}, options.label_column).read(getattr(options, option), option)
        samples, keys = _samples(source, model, material.notes)
        material.notes, material.skipped = material.notes + source.notes, material.skipped + source.skipped
        compared, subjects = (
            np.argsort(keys, kind="stable")[:COMPARED_ROWS],
            _classes(source, model.classes, options.labels),
        )
        material.reference, material.eval_subjects = samples(compared).cpu(), subjects[compared]
        if option == "data":
            material.samples, material.subjects, material.digest = (
                samples,
                subjects,
                keys.tobytes() + subjects.tobytes(),
            )
    return material


def _samples(source: Source, model: PixelPipeline, notes: list[str]) -> tuple[Samples, np.ndarray]:
    """From -1 to 1, in the model's shape. An image is cropped to fit, not squeezed."""
    content, (channels, height, width) = source.content, model.shape
    if isinstance(content, Images) and model.draws:
        size, plain = (width, height), scaled_to((width, height))
        fits = all(picture.size[0] * height == picture.size[1] * width for picture in content.pictures)

        def prepare(image: Image.Image) -> Tensor:
            return 2 * plain(image if fits else ImageOps.fit(image, size, Image.Resampling.BILINEAR)) - 1

        return Slices.of_images(content, Look(prepare, channels), model.device).take, content.keys()
    if not isinstance(content, Tensors) or not isinstance(x := content.tensors(), Tensor):
        raise TuteeError(f"{source.name} holds no samples for {model.name}. Give a folder of images, or an array.")
    x = (
        x[:, None]
        if x.ndim == 3
        else x.movedim(-1, 1)
        if x.shape[1:] == (height, width, channels) != model.shape
        else x
    )
    if x.shape[1:] != model.shape or not x.isfinite().all():
        raise TuteeError(
            f"{source.name} must hold finite samples of the shape {model.shape}. It has {tuple(x.shape[1:])}."
        )
    top = None if x.min() < 0 or not model.draws else 1 if x.max() <= 1 else 255
    notes += [f"{source.name}: took the values to run from 0 to {top}."] * bool(top)
    return lambda rows: sent(x[rows], model.device) * (2 / top if top else 1.0) - float(bool(top)), content.keys()


def _classes(source: Source, count: int | None, names: list[str] | None) -> np.ndarray:
    """A row without a label gets a class at random. The targets are the teacher's, so they are right for any."""
    rows = len(source.content)
    if not count or source.labels is None:
        return np.random.default_rng(0).integers(count or 1, size=rows)
    if names and len(names) != count:
        raise TuteeError(f"--labels names {len(names)} classes, and the teacher has {count}.")
    found = sorted({str(label) for label in source.labels if canonical(label) not in ("", "-1")})
    if not names and len(found) == count and not all(canonical(name).isdigit() for name in found):
        names = found  # as image folders are numbered for training
    ids = ClassIndex(names or list(map(str, range(count)))).single(source.labels, source.place)
    return np.where(ids < 0, np.random.default_rng(0).integers(count, size=rows), ids)
