"""From images to one model's input: its own size and normalisation of a view that all models share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from tutee.data.images import Box, Images, Picture, has_room, in_threads
from tutee.models.hardware import sent

Prepare = Callable[[Image.Image], Tensor]
"""What a model's users do to one image: (channels, height, width)."""


KEPT_PIXELS, KEPT_VIEWS = 96 * 96, 8
"""Resizing so small an image takes as long as a model does. The control's views go on, and never come again."""
Kept = dict[tuple[Picture, int], bytes | Tensor]


def scaled_to(size: tuple[int, int]) -> Prepare:
    """For a model that states nothing: resized, with values from 0 to 1."""

    def prepare(image: Image.Image) -> Tensor:
        values = np.atleast_3d(np.array(image.resize(size, Image.Resampling.BILINEAR)))
        return torch.from_numpy(values).permute(2, 0, 1) / 255

    return prepare


class Look:
    """Learns from a few probes what `prepare` does, and does that to whole batches where it gives the same."""

    def __init__(self, prepare: Prepare, channels: int, resample: int = Image.Resampling.BILINEAR) -> None:
        self.prepare, self.mode, self.resample = prepare, "L" if channels == 1 else "RGB", resample
        black, white, tinted = (self._own(Image.new("RGB", (40, 40), c)) for c in ("black", "white", (200, 90, 30)))
        self.size = black.shape[2], black.shape[1]
        self.offset = black[:, :1, :1].clone()
        self.scale = (white[:, :1, :1] - self.offset) / 255
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(48, 72, 3), dtype=np.uint8))
        self.is_affine = self._gives(Image.new("RGB", (40, 40), (200, 90, 30)), tinted)
        self.only_resizes = self._gives(noise, self._own(noise))
        self.has_one_size = self._own(noise).shape == black.shape

    def _own(self, image: Image.Image) -> Tensor:
        return self.prepare(image.convert(self.mode)).float()

    def _gives(self, image: Image.Image, expected: Tensor) -> bool:
        found = self._normalised([self._resized(image, None, False).tobytes()], torch.device("cpu"))[0]
        return found.shape == expected.shape and bool(((found - expected).abs() <= 1.5 * self.scale.abs()).all())

    def _resized(self, image: Image.Image, box: Box | None, mirrored: bool) -> Image.Image:
        """The resizing is done in grey if the image or the model is."""
        image = image.convert("L") if image.mode != self.mode == "L" else image
        image = image.resize(self.size, self.resample, box)
        image = image if image.mode == self.mode else image.convert(self.mode)
        return ImageOps.mirror(image) if mirrored else image

    def _normalised(self, images: list[bytes], device: torch.device) -> Tensor:
        values = torch.frombuffer(bytearray().join(images), dtype=torch.uint8)
        # Channels stay last in memory, where convolutions are fastest.
        values = sent(values.view(len(images), self.size[1], self.size[0], -1), device).permute(0, 3, 1, 2)
        return values.float().mul_(sent(self.scale, device)).add_(sent(self.offset, device))

    def _seen(self, picture: Picture, view: int, crop: tuple[Box, bool]) -> bytes | Tensor:
        """An image as it is goes through `prepare`, as in service. A view is only resized."""
        if not view and not self.only_resizes and self.has_one_size:
            return self._own(picture.image())
        resized = self._resized(picture.image(), *crop)
        return resized.tobytes() if self.is_affine else self._own(resized)

    def batch(self, images: Images, device: torch.device, kept: Kept) -> Tensor:
        """What is slow to make again is `kept`, as far as memory allows."""
        rows = list(zip(images.pictures, images.views.tolist(), strict=True))
        parts: list[Any] = list(map(kept.get, rows))
        if new := [place for place, part in enumerate(parts) if part is None]:
            crops, room = images.crops(), has_room(0)
            views = KEPT_VIEWS if math.prod(self.size) <= KEPT_PIXELS else int(not self.only_resizes)
            made = in_threads(lambda place: self._seen(*rows[place], crops[place]), new, images.large)
            for place, part in zip(new, made, strict=True):
                parts[place] = kept.setdefault(rows[place], part) if room and rows[place][1] < views else part
        resized = [part for part in parts if isinstance(part, bytes)]
        if len(resized) == len(parts):
            return self._normalised(resized, device)
        done = iter(self._normalised(resized, device) if resized else ())
        stacked = torch.stack([sent(part, device) if isinstance(part, Tensor) else next(done) for part in parts])
        return stacked.to(memory_format=torch.channels_last)  # `contiguous` would leave one channel as it is
