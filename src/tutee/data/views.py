"""Random views of rows that keep their meaning. Each follows from its own seed, whichever rows are beside it."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from tutee.data.inputs import Inputs, Table, Tensors, Texts, uniform
from tutee.errors import TuteeError

MILD_AREA, STRONG_AREA, SHIFT, STRETCH = 0.9, 0.7, 0.03, 0.2
SMALL_SIDE, LARGE_AREA = 64, 0.25
SWAPPED_SHARE = 0.2


def _draws(seeds: np.ndarray, count: int) -> np.ndarray:
    return uniform((pd.util.hash_array(seeds)[:, None] + np.arange(count, dtype=np.uint64)).ravel()).reshape(-1, count)


def of_pixels(images: Tensor, seeds: np.ndarray, strong: bool, flip: bool, jitter: float = 0.4) -> Tensor:
    """A crop. A `strong` one is smaller, has other brightness and contrast, and may be grey or partly hidden."""
    area, stretch, x, y, mirror, light, contrast, grey, hide, left, top = torch.from_numpy(_draws(seeds, 11).T).to(
        images, non_blocking=True
    )
    least = (STRONG_AREA if min(images.shape[2:]) < SMALL_SIDE else LARGE_AREA) if strong else MILD_AREA
    side, stretch = (least + (1 - least) * area).sqrt(), (STRETCH * strong * (stretch - 0.5)).exp()
    width, height = side * stretch, side / stretch
    across, down = ((2 * at - 1) * ((1 - size).clamp_min(0) + SHIFT) for at, size in ((x, width), (y, height)))
    width, zero = torch.where((mirror < 0.5) & flip, -width, width), torch.zeros_like(side)
    grid = functional.affine_grid(
        torch.stack([width, zero, across, zero, height, down], 1).view(-1, 2, 3), list(images.shape), False
    )
    given, images = images, functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    if strong:
        light, contrast, grey, hide, left, top = (
            own.view(-1, 1, 1, 1) for own in (light, contrast, grey, hide, left, top)
        )
        darkest, mean = images.amin((1, 2, 3), keepdim=True), images.mean((1, 2, 3), keepdim=True)
        images = mean + (images - mean) * (1 + jitter * (contrast - 0.5))
        images = darkest + (images - darkest) * (1 + jitter * (2 * light - 1))
        images = torch.where(grey < 0.2, images.mean(1, keepdim=True), images)
        rows, columns = (torch.linspace(0, 1, size, device=images.device) for size in images.shape[2:])
        hidden = ((rows[:, None] - top).abs() < 0.2) & ((columns - left).abs() < 0.2) & (hide < 0.5)
        images = torch.where(hidden, mean, images)
    return torch.empty_like(given).copy_(images)  # laid out in memory as the model is known to take them


def of_rows(inputs: Inputs) -> Callable[[np.ndarray, np.ndarray], Inputs]:
    """From rows and their seeds to a strong view: some words are dropped, or some values are another row's."""

    def swaps(rows: np.ndarray, seeds: np.ndarray, width: int) -> np.ndarray:
        draws = _draws(seeds, width)
        return np.where(draws < SWAPPED_SHARE, (draws / SWAPPED_SHARE * len(inputs)).astype(int), rows[:, None])

    def dropping(text: str, seed: np.uint64) -> str:
        words = np.array(text.split(), object)
        return " ".join(words[np.random.default_rng(seed).random(len(words)) >= SWAPPED_SHARE]) or text

    def view(rows: np.ndarray, seeds: np.ndarray) -> Inputs:
        if isinstance(inputs, Texts):
            texts = [
                [dropping(text, seed) for text in row] for row, seed in zip(inputs.values[rows], seeds, strict=True)
            ]
            return Texts(np.array(texts, object))
        if isinstance(inputs, Table):
            columns = zip(inputs.frame.items(), swaps(rows, seeds, inputs.frame.shape[1]).T, strict=True)
            return Table(pd.DataFrame({name: cells.iloc[own].reset_index(drop=True) for (name, cells), own in columns}))
        if not isinstance(inputs, Tensors) or not isinstance(x := inputs.values.get(""), Tensor):
            raise TuteeError(
                "--teacher ema makes views of images, texts, tables or one tensor, and these rows are none of them."
            )
        flat = x.reshape(len(x), -1)
        return Tensors({"": flat.gather(0, torch.from_numpy(swaps(rows, seeds, flat.shape[1]))).view(-1, *x.shape[1:])})

    return view
