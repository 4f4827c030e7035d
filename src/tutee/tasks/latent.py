"""Pipelines that draw from prompts. Each family conditions its denoiser in its own way, so the pipeline itself is
run as far as that call, and the arguments are kept. A check against its own sampling shows that nothing is missed.
"""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from tutee.data.images import has_room
from tutee.errors import TuteeError, cause
from tutee.models.blocks import forwarding, seeded
from tutee.models.denoiser import Condition, Denoiser
from tutee.models.hardware import Arithmetic, sent
from tutee.tasks.diffusion import Diffusion


class _Reached(Exception):
    pass


class LatentPipeline(Diffusion):
    def __init__(self, pipeline: Any, name: str, device: torch.device, scale: float | None, side: int | None) -> None:
        self.pipeline, self.part = pipeline.to(device), "unet" if hasattr(pipeline, "unet") else "transformer"
        pipeline.set_progress_bar_config(disable=True)
        super().__init__(getattr(pipeline, self.part).float(), pipeline.scheduler, name, device)
        for part in pipeline.components.values():
            if isinstance(part, nn.Module):
                part.float().eval()
        accepted = inspect.signature(pipeline.__call__).parameters
        if not accepted.keys() >= {"guidance_scale", "latents", "callback_on_step_end"} or "image" in accepted:
            raise TuteeError(f"{name} is a {type(pipeline).__name__}. Tutee distils pipelines from text to one image.")
        self.scale = self.sampling.get("guidance_scale", accepted["guidance_scale"].default) if scale is None else scale
        self.size = {"height": side, "width": side} if side else {}
        pipeline.scheduler = self.schedule.scheduler(2)
        self._kept: dict[str, Condition] = {}
        (z, time, one), (_, _, two) = self._first_call(["a"]), self._first_call(["a", "b"])
        self.shape, self._time_scale = tuple(z.shape[1:]), float(time.flatten()[0] / pipeline.scheduler.timesteps[0])
        self._by_row = tree_map(lambda a, b: isinstance(a, Tensor) and a.shape != b.shape, one, two)
        self.guidance = self.scale if len(z) == 2 else None
        self._check()

    def _run(self, prompts: list[str], steps: int, **settings: Any) -> Any:
        settings = {"guidance_scale": self.scale, **self.size, **settings}
        try:
            with seeded(0):
                return self.pipeline(prompt=prompts, num_inference_steps=steps, **settings)[0]
        except (ValueError, TypeError) as error:
            raise TuteeError(f"{self.name} cannot be run on prompts ({cause(error)}).") from error

    def _first_call(self, prompts: list[str]) -> tuple[Tensor, Tensor, dict[str, Any]]:
        signature, seen = inspect.signature(self.network.forward), dict[str, Any]()

        def stop(*args: Any, **kwargs: Any) -> None:
            seen.update(signature.bind(*args, **kwargs).arguments)
            raise _Reached

        with forwarding(self.network, stop), suppress(_Reached):
            self._run(prompts, 2)
        return seen.pop(next(iter(signature.parameters))), seen.pop("timestep"), seen

    def _check(self) -> None:
        z, prompts = torch.randn(1, *self.shape, generator=torch.Generator().manual_seed(0)).to(self.device), ["a"]
        own = Denoiser(
            self.network, self.call, self.schedule.student_prediction, Arithmetic(self.device), self.guidance
        )
        expected = self._run(prompts, 2, latents=z.clone(), output_type="latent")
        found = own.sample(z, self.schedule.grid(2), self.condition(np.array(prompts, object)))
        if found.shape != expected.shape or not (found - expected).norm() <= 0.01 * expected.norm():
            raise TuteeError(
                f"{self.name} does more between its steps than Tutee can repeat, so a student would sample wrongly."
            )

    def _rows(self, arguments: Any, row: int) -> Any:
        return tree_map(
            lambda by_row, own: own[row : row + 1].to("cpu", copy=True) if by_row else own, self._by_row, arguments
        )

    def condition(self, subjects: np.ndarray) -> Condition:
        found = {prompt: self._kept.get(prompt) for prompt in subjects.tolist()}
        if missing := [prompt for prompt, own in found.items() if own is None]:
            arguments, guided = self._first_call(missing)[2], self.guidance is not None
            for row, prompt in enumerate(missing):  # under guidance the empty prompts come first
                empty = self._rows(arguments, row) if guided else None
                found[prompt] = Condition(self._rows(arguments, row + guided * len(missing)), empty)
            self._kept |= {prompt: own for prompt, own in found.items() if own} if has_room(0) else {}

        def joined(parts: Any) -> Any:
            return parts[0] and tree_map(
                lambda by_row, *own: sent(torch.cat(own), self.device) if by_row else own[0], self._by_row, *parts
            )

        return Condition(*map(joined, zip(*(found[prompt] or () for prompt in subjects.tolist()), strict=True)))

    def call(self, network: Any, z: Tensor, times: Tensor, given: Any) -> Tensor:
        return network(z, timestep=times if self._time_scale == 1 else times * self._time_scale, **given)[0]

    @property
    def draws(self) -> bool:
        return True

    def decoded(self, samples: Tensor) -> Tensor:
        """By the pipeline, whose one step is replaced with the sample."""

        def nothing(*args: Any, **kwargs: Any) -> tuple[Tensor]:
            return (torch.zeros_like(args[0] if args else kwargs["hidden_states"]),)

        self.pipeline.scheduler = self.schedule.scheduler(1)
        with forwarding(self.network, nothing):
            images = [
                self._run(
                    [""], 1, output_type="pt", callback_on_step_end=lambda *_, z=z: {"latents": z.to(self.device)}
                )
                for z in samples.split(1)
            ]
        self.pipeline.scheduler = self.schedule.scheduler(2)
        return torch.cat(images).float().cpu()

    def whole(self, network: nn.Module, steps: int) -> Any:
        parts = self.pipeline.components | {self.part: network, "scheduler": self.schedule.scheduler(steps)}
        settings = inspect.signature(type(self.pipeline)).parameters.keys() & self.pipeline.config.keys()
        return type(self.pipeline)(**{name: self.pipeline.config[name] for name in settings} | parts)

    def save(self, folder: Path, network: Any, steps: int, last: bool) -> None:
        """Text encoders are large and do not change, so an earlier stage has only its denoiser and its scheduler."""
        if last:
            return super().save(folder, network, steps, last)
        network.save_pretrained(folder / self.part)
        return self.schedule.scheduler(steps).save_pretrained(folder / "scheduler")

    def settings(self, steps: int) -> dict[str, Any]:
        return super().settings(steps) | {"guidance_scale": self.scale if self.guidance is None else 1.0, **self.size}

    def usage(self, steps: int) -> str:
        settings = self.settings(steps)
        return (
            "from diffusers import DiffusionPipeline\n\n"
            "pipeline = DiffusionPipeline.from_pretrained(folder)\n"
            f'image = pipeline("A prompt.", {", ".join(f"{name}={own}" for name, own in settings.items())}).images[0]'
        )
