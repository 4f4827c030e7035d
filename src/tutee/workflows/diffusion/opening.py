"""From a name, a folder, a pipeline or a pair of denoiser and scheduler to a `Diffusion`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tutee import extras
from tutee.errors import TuteeError
from tutee.models import hub
from tutee.models.hardware import choose_device
from tutee.options import TrainOptions
from tutee.tasks.diffusion import Diffusion, PixelPipeline, PlainDenoiser
from tutee.tasks.latent import LatentPipeline
from tutee.workflows.opening import Named


@contextmanager
def hushed() -> Iterator[None]:
    extras.require("diffusion", "A diffusion model")
    from diffusers.utils import logging

    with hub.hushed(logging), hub.hushed():
        yield


def open_diffusion(named: Named, options: TrainOptions) -> Diffusion:
    """The user's objects are copied."""
    from diffusers import DiffusionPipeline

    found, device = named.found, choose_device(options.device)
    if isinstance(found, tuple):
        return PlainDenoiser(copy.deepcopy(found[0]).float(), found[1], type(found[0]).__name__, device)
    if not isinstance(found, str | DiffusionPipeline):
        raise TuteeError(f"{named.name} is not a diffusers pipeline. Give one, or the pair (denoiser, scheduler).")
    with hub.loading(found, "a diffusers pipeline"):
        settings = {"dtype": torch.float32, "trust_remote_code": options.trust_remote_code}
        pipeline = (
            DiffusionPipeline.from_pretrained(found, **settings) if isinstance(found, str) else copy.deepcopy(found)
        )
    if hasattr(pipeline, "encode_prompt"):
        return LatentPipeline(pipeline, named.name, device, options.guidance_scale, options.image_size)
    if pipeline.components.keys() != {"unet", "scheduler"}:
        raise TuteeError(
            f"{named.name} is a {type(pipeline).__name__}. From Python, give its (denoiser, scheduler) as the teacher."
        )
    return PixelPipeline(pipeline, named.name, device)
