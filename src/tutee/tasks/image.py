"""transformers and timm models of images: classifiers, and backbones that give a vector."""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tutee.data.inputs import Inputs
from tutee.models import hub
from tutee.models.fingerprint import fingerprint
from tutee.models.pixels import Look
from tutee.tasks.network import Embedder, Pretrained
from tutee.tasks.slices import Slices

PROJECTION = "projection.safetensors"


class ImageNetwork(Pretrained):
    reads_images = True

    def __init__(self, model: Any, processor: Any, name: str, device: torch.device) -> None:
        super().__init__(model, name, device)
        self.processor = processor

        def prepare(image: Image.Image) -> Tensor:
            return processor(image, return_tensors="pt")["pixel_values"][0]

        resample = getattr(processor, "resample", None)
        with hub.loading(name, "a model of images"):
            usual = resample if isinstance(resample, int) else Image.Resampling.BILINEAR
            self.look = Look(prepare, getattr(model.config, "num_channels", 3), usual)

    def encode(self, inputs: Inputs) -> Slices:
        return Slices.of_images(inputs, self.look, self.device)

    def single_call(self, row: Inputs) -> Callable[[], Any]:
        batch = self.eval().encode(row).take(np.zeros(1, int)).contiguous()
        return lambda: self(batch).cpu()

    def fingerprint(self) -> str:
        sight = json.dumps(self.processor.to_dict(), sort_keys=True, default=str)
        return fingerprint(self.model, hub.settings_text(self.model), sight, getattr(self, "projection", None))

    def save(self, folder: Path) -> None:
        with hub.hushed():
            self.model.save_pretrained(folder)
            self.processor.save_pretrained(folder)


class ImageClassifier(ImageNetwork):
    def __init__(self, model: Any, processor: Any, name: str, device: torch.device) -> None:
        super().__init__(model, processor, name, device)
        names = hub.class_names(model)
        times = Counter(names)  # ImageNet has two classes called crane
        self.classes = [name if times[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)]
        self.multi_label = model.config.problem_type == hub.MULTI_LABEL

    def run(self, tensors: Tensor) -> Tensor:
        return self.model(pixel_values=tensors).logits

    def usage(self) -> str:
        return (
            "from transformers import pipeline\n\n"
            'classify = pipeline("image-classification", folder)\n'
            'print(classify("photo.jpg"))'
        )


class ImageEmbedder(ImageNetwork, Embedder):
    """The backbone's pooled output, or else its first token. A projection may take it into a teacher's space."""

    def __init__(self, model: Any, processor: Any, name: str, device: torch.device) -> None:
        super().__init__(model, processor, name, device)
        self.projection: nn.Module = nn.Identity()

    def run(self, tensors: Tensor) -> Tensor:
        output = self.model(pixel_values=tensors)
        pooled = getattr(output, "pooler_output", None)
        return self.projection((output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1))

    def unproject(self) -> None:
        self.projection = nn.Identity()

    def project(self, layer: nn.Linear, like: Any) -> None:
        self.projection = layer.to(self.device)

    def whole(self) -> Any:
        """A module from pixels to vectors."""
        return self

    def load_projection(self, folder: Path) -> None:
        if (folder / PROJECTION).is_file():
            with hub.loading(str(folder), "a model of images"):
                weights = load_file(folder / PROJECTION)
                self.project(nn.Linear(*weights["weight"].shape[::-1]), self)
                self.projection.load_state_dict(weights)

    def save(self, folder: Path) -> None:
        super().save(folder)
        if weights := self.projection.state_dict():
            save_file({name: value.cpu().contiguous() for name, value in weights.items()}, folder / PROJECTION)

    def usage(self) -> str:
        pooled = (
            "last_hidden_state[:, 0]" if getattr(self.model, "pooler", True) is None else "pooler_output.flatten(1)"
        )
        projecting = [
            f'projection = load_file(f"{{folder}}/{PROJECTION}")',
            'vector = vector @ projection["weight"].T + projection["bias"]',
        ] * isinstance(self.projection, nn.Linear)
        lines = [
            "from PIL import Image",
            *["from safetensors.torch import load_file"] * bool(projecting),
            "from transformers import AutoImageProcessor, AutoModel\n",
            'image = Image.open("photo.jpg").convert("RGB")',
            'pixels = AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")',
            f"vector = AutoModel.from_pretrained(folder)(**pixels).{pooled}",
        ]
        return "\n".join([*lines, *projecting, "print(vector)"])
