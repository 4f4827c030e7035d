"""Diffusion models of pixels or plain tensors: how each is called, shown and saved."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tutee.errors import TuteeError, cause
from tutee.models.denoiser import Condition
from tutee.models.hardware import sent
from tutee.models.memory import is_out_of_memory
from tutee.models.schedules import Schedule
from tutee.tasks.module import save_weights

SAMPLING = "_tutee_sampling"


class Diffusion(ABC):
    """A row's `subject` is what it is conditioned on: a class, a prompt, or a number for its tensors."""

    shape: tuple[int, ...] = ()
    guidance: float | None = None

    def __init__(self, network: Any, scheduler: Any, name: str, device: torch.device) -> None:
        self.network, self.name, self.device = network.to(device).eval(), name, device
        self.schedule = Schedule(scheduler)
        self.sampling: dict[str, Any] = (
            dict(getattr(network, "config", {})).get(SAMPLING, {}) if hasattr(network, "register_to_config") else {}
        )
        """Of an earlier student: the arguments that it must be sampled with."""

    def settings(self, steps: int) -> dict[str, Any]:
        return {"num_inference_steps": steps}

    def marked(self, network: Any, steps: int) -> nn.Module:
        """diffusers saves no number of steps, so the student's config gets it."""
        if hasattr(network, "register_to_config"):
            network.register_to_config(**{SAMPLING: self.settings(steps)})
        return network

    @abstractmethod
    def condition(self, subjects: np.ndarray) -> Condition: ...

    @abstractmethod
    def call(self, network: nn.Module, z: Tensor, times: Tensor, given: Any) -> Tensor: ...

    def decoded(self, samples: Tensor) -> Tensor:
        """As the user would get them. Images run from 0 to 1."""
        return (samples / 2 + 0.5).clamp(0, 1) if self.draws else samples

    @property
    def draws(self) -> bool:
        return len(self.shape) == 3 and self.shape[0] in (1, 3)

    @abstractmethod
    def whole(self, network: nn.Module, steps: int) -> Any:
        """A student as its own library has it."""

    def save(self, folder: Path, network: nn.Module, steps: int, last: bool) -> None:
        self.whole(network, steps).save_pretrained(folder)

    def rehearse(self, folder: Path) -> None:
        self.save(folder, self.network, 1, last=True)

    @abstractmethod
    def usage(self, steps: int) -> str: ...


class PixelPipeline(Diffusion):
    def __init__(self, pipeline: Any, name: str, device: torch.device) -> None:
        super().__init__(pipeline.unet.float(), pipeline.scheduler, name, device)
        config = self.network.config
        if (
            type(self.network).__name__ != "UNet2DModel"
            or config.in_channels != config.out_channels
            or not config.sample_size
        ):
            raise TuteeError(
                f"{name} is no plain pipeline of images. From Python, give (denoiser, scheduler) as the teacher."
            )
        if config.class_embed_type:
            raise TuteeError(f"{name} is conditioned on more than a class. From Python, give (denoiser, scheduler).")
        size = config.sample_size
        self.shape = (config.in_channels, *((size, size) if isinstance(size, int) else size))
        self.classes: int | None = config.num_class_embeds
        self.network.to(memory_format=torch.channels_last)
        if self.shape[1] == self.shape[2]:
            self.network.register_to_config(sample_size=self.shape[1])
        # ConsistencyModelPipeline is the one that takes classes, and it knows neither flows nor oblong images.
        self._takes_classes = (
            bool(self.classes) and self.schedule.prediction != "flow" and self.shape[1] == self.shape[2]
        )

    def condition(self, subjects: np.ndarray) -> Condition:
        return Condition(sent(subjects, self.device) if self.classes else None)

    def call(self, network: nn.Module, z: Tensor, times: Tensor, given: Any) -> Tensor:
        return network(z, times, class_labels=given).sample

    def whole(self, network: Any, steps: int) -> Any:
        from diffusers import ConsistencyModelPipeline, DDPMPipeline

        # DDIMPipeline would replace the scheduler with its own.
        kind = ConsistencyModelPipeline if self._takes_classes else DDPMPipeline
        return kind(copy.deepcopy(network).to(memory_format=torch.contiguous_format), self.schedule.scheduler(steps))

    def usage(self, steps: int) -> str:
        if self.classes and not self._takes_classes:
            opening = (
                "from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained(folder)\n"
            )
            return _loop(
                f"{opening}model, scheduler = pipeline.unet, pipeline.scheduler",
                steps,
                self.shape,
                ", torch.tensor([0]))[0]",
            )
        return (
            "from diffusers import DiffusionPipeline\n\n"
            "pipeline = DiffusionPipeline.from_pretrained(folder)\n"
            f"image = pipeline(num_inference_steps={steps}{', class_labels=0' * bool(self.classes)}).images[0]"
        )


class PlainDenoiser(Diffusion):
    """Called as `module(z, t)`, `module(z, t, condition)` or `module(z, t, **condition)`."""

    conditions: Any = None
    _wraps_output = False

    def condition(self, subjects: np.ndarray) -> Condition:
        return Condition(tree_map_only(Tensor, lambda own: sent(own[subjects], self.device), self.conditions))

    def call(self, network: nn.Module, z: Tensor, times: Tensor, given: Any) -> Tensor:
        try:
            output = (
                network(z, times, **given)
                if isinstance(given, Mapping)
                else network(z, times, *[given] * (given is not None))
            )
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            raise TuteeError(
                f"{self.name} cannot be called with samples of the shape {tuple(z.shape)}, times and the data's "
                f"conditions ({cause(error)})."
            ) from error
        self._wraps_output = not isinstance(output, Tensor)
        output = output[0] if self._wraps_output else output
        if output.shape != z.shape:
            raise TuteeError(
                f"{self.name} turns the shape {tuple(z.shape)} into {tuple(output.shape)}. A denoiser keeps it."
            )
        return output

    def whole(self, network: nn.Module, steps: int) -> Any:
        return network

    def save(self, folder: Path, network: nn.Module, steps: int, last: bool) -> None:
        self.schedule.scheduler(steps).save_pretrained(folder)
        if hasattr(network, "save_pretrained"):
            return network.save_pretrained(folder)  # type: ignore[operator]
        return save_weights(network, folder)

    def usage(self, steps: int) -> str:
        kind, given = type(self.schedule.scheduler(steps)).__name__, self.conditions
        opening = (
            f"from diffusers import {kind}\n\n"
            "model = ...  # build the denoiser as for training, and load the safetensors file into it\n"
            f"scheduler = {kind}.from_pretrained(folder)"
        )
        condition = "" if given is None else ", **condition" if isinstance(given, Mapping) else ", condition"
        return _loop(opening, steps, self.shape, f"{condition}){'[0]' * self._wraps_output}")


def _loop(opening: str, steps: int, shape: tuple[int, ...], closing: str) -> str:
    return (
        f"import torch\n{opening}\n"
        f"scheduler.set_timesteps({steps})\n"
        f"z = torch.randn({[1, *shape]})\n"
        "for t in scheduler.timesteps:\n"
        f"    z = scheduler.step(model(z, t[None]{closing}, t, z).prev_sample"
    )
