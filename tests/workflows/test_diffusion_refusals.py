"""Diffusion models that cannot be distilled, and samples that do not suit them."""

from unittest.mock import Mock

import diffusers
import pytest
import torch
from diffusion_helpers import QUICK, Exact, latent_pipeline, pixel_pipeline, points, scheduler
from torch import nn

import tutee
from tutee import TuteeError

X = points(16)


class Giving(nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output, self.scale = output, nn.Parameter(torch.ones(()))

    def forward(self, z, t):
        return self.output(z) * self.scale


def plain(model=None, schedule=None, **options):
    return {"teacher": (model or Exact("flow"), schedule or scheduler("flow")), "data": X} | options


def pixels(**config):
    pipeline = pixel_pipeline()
    pipeline.unet.register_to_config(**config)
    return {"teacher": pipeline}


def unconditional_latents():
    return diffusers.LDMPipeline(nn.Identity(), pixel_pipeline().unet, diffusers.DDIMScheduler())


def prompted(kind=None, **options):
    pipeline = latent_pipeline("sd")
    pipeline.__class__ = kind or type(pipeline)
    return {"teacher": pipeline, "data": ["a cat", "a dog"]} | options


def rescaling():
    class Rescaling(diffusers.StableDiffusionPipeline):
        def prepare_latents(self, *given, **settings):
            return 2 * super().prepare_latents(*given, **settings)

    return Rescaling


CASES = {
    "--data is needed.*holds samples": lambda: plain(data=None),
    "one tensor of finite samples": lambda: plain(data=X / 0),
    "16 samples, and not as many conditions": lambda: plain(data=(X, torch.zeros(3))),
    "differ in shape": lambda: plain(eval_data=torch.zeros(4, 3)),
    "cannot be called with samples of the shape": lambda: plain(data=torch.zeros(16, 3)),
    r"turns the shape \(2, 2\) into \(2, 1\)": lambda: plain(Giving(lambda z: z[:, :1])),
    "--feature-extractor reads images": lambda: plain(feature_extractor=nn.Identity()),
    "neither a schedule of betas nor a plain flow": lambda: plain(schedule=diffusers.EDMEulerScheduler()),
    "also predicts its variance": lambda: plain(schedule=diffusers.DDPMScheduler(variance_type="learned")),
    "is not a diffusers pipeline": lambda: plain(teacher=Exact("flow"), task="diffusion"),
    "is a LDMPipeline. From Python": lambda: {"teacher": unconditional_latents()},
    "no plain pipeline of images": lambda: pixels(out_channels=6),
    "conditioned on more than a class": lambda: pixels(class_embed_type="identity"),
    "names 3 classes, and the teacher has 2": lambda: (
        {"teacher": pixel_pipeline(classes=2), "data": (torch.rand(4, 3, 8, 8), [0, 1, 0, 1]), "labels": "a,b,c"}
    ),
    "a prompt to train on, and another": lambda: prompted(data=["a cat"]),
    "from text to one image": lambda: prompted(diffusers.StableDiffusionImg2ImgPipeline),
    "cannot be run on prompts.*divisible by 8": lambda: prompted(image_size=9),
    "does more between its steps": lambda: prompted(rescaling()),
}


@pytest.mark.parametrize("message", CASES)
def test_training(message):
    with pytest.raises(TuteeError, match=message):
        tutee.train(**QUICK | CASES[message]())


def test_samples_of_nan_are_not_trained_on():
    pipeline = pixel_pipeline()
    pipeline.unet.conv_out.bias.data.fill_(torch.nan)
    with pytest.raises(TuteeError, match="gives NaN or infinity"):
        tutee.distill(pipeline, **QUICK)


def test_a_denoisers_lack_of_memory_is_not_blamed_on_the_samples():
    with pytest.raises(TuteeError, match=r"^The device has run out of memory"):
        tutee.train(**QUICK | plain(Giving(Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")))))


def test_no_other_verb_takes_one():
    with pytest.raises(TuteeError, match="only `tutee train` takes"):
        tutee.predict(pixel_pipeline(), X)
