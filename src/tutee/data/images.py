"""Images as rows: found, checked, decoded once as far as memory allows, and seen in seeded views."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import psutil
from PIL import Image, ImageOps

from tutee import progress
from tutee.data.inputs import KEY, Inputs, hashed, uniform, varied
from tutee.errors import TuteeError, cause, counted, listed

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
    ".heic",
}
KEPT_SIDE, SMALL_SIDE, MAX_BYTES = 512, 64, 256 << 20
LEAST_AREAS, MOST_STRETCH = (0.35, 0.75), 4 / 3
"""What a view shows at least, of a large and of a small image. Caches hold views by number, so these are fixed."""
THREADS = min(16, os.cpu_count() or 1)

A = TypeVar("A")
B = TypeVar("B")


def in_threads(function: Callable[[A], B], values: Sequence[A], worth_it: bool = True) -> list[B]:
    """Pillow lets other threads run while it decodes and resizes, which pays on all but small images."""
    if not worth_it or len(values) < 2:
        return list(map(function, values))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, values))


def has_room(size: int) -> bool:
    """Whether this much may stay in memory only to save time."""
    memory = psutil.virtual_memory()
    return memory.available - size > memory.total / 2


def _as_seen(image: Image.Image) -> Image.Image:
    """Upright, grey or RGB in 8 bits, on white where it is transparent, and no larger than models need."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, np.float32)
        top = next((top for top in (1, 255) if values.max() <= top and ";16" not in image.mode), 65535)
        image = Image.fromarray((values * (255 / top)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode in ("L", "RGB") else image.convert("RGB")
    if (share := KEPT_SIDE / min(image.size)) < 1:
        image = image.resize((round(image.width * share), round(image.height * share)), reducing_gap=2)
    return image


class Picture:
    """One image: a file, the bytes of one, or Pillow's."""

    def __init__(self, source: Path | bytes | Image.Image, name: str) -> None:
        self.source, self.name, self.key = source, name, b""
        self.decoded: Image.Image | None = None

    def image(self) -> Image.Image:
        return self.decoded or self.decode()

    def decode(self) -> Image.Image:
        source = self.source
        try:
            if isinstance(source, Image.Image):
                image = _as_seen(source)
                content = repr((image.mode, image.size)).encode() + image.tobytes()
            else:
                if isinstance(source, Path) and source.stat().st_size > MAX_BYTES:
                    raise ValueError(f"it is over {MAX_BYTES >> 20} MB")
                content = source.read_bytes() if isinstance(source, Path) else source
                opened = Image.open(BytesIO(content), formats=FORMATS)
                opened.draft(None, (KEPT_SIDE, KEPT_SIDE))
                image = _as_seen(opened)
        except Image.UnidentifiedImageError:
            raise TuteeError(f"{self.name} is not an image in one of the formats {listed(FORMATS)}.") from None
        except Exception as error:  # each of Pillow's decoders raises its own kinds
            raise TuteeError(f"{self.name} cannot be read ({cause(error)}).") from None
        key = hashed([content], "image").tobytes()
        if self.key not in (b"", key):
            raise TuteeError(f"{self.name} has changed since this run began. Run again.")
        self.key, self.size = key, image.size
        return image


def as_picture(cell: Any, name: str) -> Picture | None:
    """For Pillow's images, and for those of a `datasets.Dataset`."""
    if isinstance(cell, Mapping) and cell.keys() == {"bytes", "path"}:
        return Picture(cell["bytes"] or Path(cell["path"] or ""), name)
    return Picture(cell, name) if isinstance(cell, Image.Image) else None


def folder_pictures(folder: Path) -> tuple[list[Picture], list[str | None], list[str]]:
    """The images under a folder, the name of each one's first subfolder, and notes."""
    paths, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        repeated = (real := Path(parent).resolve()) in seen
        seen.add(real)
        folders[:] = [] if repeated else sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        paths += [Path(parent, name) for name in sorted(names) if name[0] != "." and not repeated]
    others = [path.name for path in paths if path.suffix.lower() not in SUFFIXES]
    paths = [path for path in paths if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise TuteeError(f"{folder} is a folder without images. Give a data file, or a folder of images.")
    labels = [next(iter(path.relative_to(folder).parts[:-1]), None) for path in paths]
    notes = [f"{folder}: passed over {counted(len(others), 'other file')}: {listed(others, 3)}."] * bool(others)
    return [Picture(path, os.fsencode(path).decode(errors="replace")) for path in paths], labels, notes


def readable(pictures: Sequence[Picture]) -> tuple[np.ndarray, list[str]]:
    """Which can be decoded, and what is wrong with the others."""

    def trouble(picture: Picture) -> str:
        try:
            picture.decoded = picture.decode()
        except TuteeError as error:
            return str(error)
        return ""

    troubles: list[str] = []
    with progress.bar("Reading images", len(pictures)) as advance:
        for start in range(0, len(pictures), 256):
            large = not start or min(getattr(pictures[0], "size", [KEPT_SIDE])) >= SMALL_SIDE
            troubles += in_threads(trouble, part := pictures[start : start + 256], large)
            for picture in part if not has_room(0) else ():
                picture.decoded = None
            advance(len(part))
    return np.flatnonzero([not text for text in troubles]), [text for text in troubles if text]


Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Images(Inputs):
    """Row `r + v * len(images)` is the view `v` of the row `r`. The view 0 is the image as it is."""

    pictures: np.ndarray
    views: np.ndarray
    flip: bool = False

    @classmethod
    def of(cls, pictures: Iterable[Picture]) -> Self:
        held = np.fromiter(pictures, object)
        return cls(held, np.zeros(len(held), int))

    def __len__(self) -> int:
        return len(self.pictures)

    def take(self, rows: np.ndarray) -> Self:
        views, rows = np.divmod(rows, len(self))
        return replace(self, pictures=self.pictures[rows], views=self.views[rows] + views)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls.of(chain.from_iterable(part.pictures for part in parts))

    def keys(self) -> np.ndarray:
        own = np.frombuffer(b"".join([picture.key for picture in self.pictures]), KEY)
        return varied(own, 2 * self.views - (self.flip & (self.views > 0)))

    @property
    def large(self) -> bool:
        return min(self.pictures[0].size) >= SMALL_SIDE

    def crops(self) -> list[tuple[Box, bool]]:
        """For each row the part that it shows, and whether mirrored. They follow from its key alone."""
        seeds = np.frombuffer(self.keys().tobytes(), np.uint64)[::2]
        area, stretch, across, down, mirror = (uniform(seeds, stream) for stream in range(5))
        sizes = np.array([picture.size for picture in self.pictures], float).T
        least = np.where(sizes.min(0) < SMALL_SIDE, LEAST_AREAS[1], LEAST_AREAS[0])
        side = np.sqrt((least + (1 - least) * area) * sizes.prod(0))
        shown = np.minimum(sizes, side * MOST_STRETCH ** np.stack([stretch - 0.5, 0.5 - stretch]))
        shown = np.where(self.views > 0, shown, sizes)
        corner = (sizes - shown) * np.stack([across, down])
        boxes = np.vstack([corner, np.minimum(corner + shown, sizes)]).T.tolist()
        return list(zip(map(tuple, boxes), (self.flip & (self.views > 0) & (mirror < 0.5)).tolist(), strict=True))

    def native(self) -> list[Image.Image]:
        def shown(row: tuple[Picture, tuple[Box, bool]]) -> Image.Image:
            picture, (box, mirrored) = row
            image = picture.image().crop(box).convert("RGB")
            return ImageOps.mirror(image) if mirrored else image

        return in_threads(shown, list(zip(self.pictures, self.crops(), strict=True)), self.large)
