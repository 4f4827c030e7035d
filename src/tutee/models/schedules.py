"""A diffusion model's noise levels. They are read off the very scheduler that is saved, so the two cannot differ."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tutee.errors import TuteeError
from tutee.losses import Level
from tutee.models.hardware import sent

LEAST_SIGNAL = 1e-6
KNOWN_BETAS = ("linear", "scaled_linear", "squaredcos_cap_v2")


@dataclass(frozen=True)
class Grid:
    """From pure noise to a clean sample, which has a level and no time."""

    times: Tensor
    alphas: Tensor
    sigmas: Tensor

    def __len__(self) -> int:
        return len(self.times)

    def level(self, places: Tensor, like: Tensor) -> Level:
        shape = (-1, *[1] * (like.ndim - 1))
        return Level(
            *(sent(values[places].view(shape).to(like.dtype), like.device) for values in (self.alphas, self.sigmas))
        )


class Schedule:
    def __init__(self, scheduler: Any) -> None:
        self.config, name = scheduler.config, type(scheduler).__name__
        flows = name.startswith("FlowMatch") or self.config.get("prediction_type") == "flow_prediction"
        if self.config.get("invert_sigmas") or not (flows or hasattr(scheduler, "betas")):
            raise TuteeError(
                f"{name} follows neither a schedule of betas nor a plain flow, so its model cannot be distilled."
            )
        if str(self.config.get("variance_type")).startswith("learned"):
            raise TuteeError(
                "The teacher also predicts its variance, which a student of few steps cannot be saved with."
            )
        self.prediction: str = "flow" if flows else self.config.get("prediction_type", "epsilon")
        self.betas = None if flows else scheduler.betas.tolist()
        # Where next to no signal is left, an x that is worked out from ε is mostly error, and only clipping holds it.
        blind = self.prediction == "epsilon" and float(scheduler.alphas_cumprod[-1]) < LEAST_SIGNAL
        self.clip = self.config.get("clip_sample_range", 1.0) if blind else None
        if blind and not self.config.get("clip_sample"):
            raise TuteeError(
                "The teacher predicts ε on a schedule that ends in pure noise, where that says nothing of x. Give "
                "its scheduler clip_sample=True."
            )
        # At few steps, an x that is worked out from ε magnifies every error.
        self.student_prediction = "v_prediction" if self.prediction == "epsilon" else self.prediction

    def scheduler(self, steps: int) -> Any:
        """Deterministic, on the times i / steps."""
        from diffusers import DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler

        config, count = self.config, self.config["num_train_timesteps"]
        if self.betas is None:
            return FlowMatchEulerDiscreteScheduler(count, shift=1.0, shift_terminal=1 / steps if steps > 1 else None)
        names = ("beta_start", "beta_end", "beta_schedule", "trained_betas", "rescale_betas_zero_snr")
        betas = {name: config[name] for name in names if name in config}
        if betas.get("beta_schedule") not in KNOWN_BETAS:
            betas = {"trained_betas": self.betas, "rescale_betas_zero_snr": self.betas[-1] == 1}
        return DPMSolverMultistepScheduler(
            count,
            **betas,
            solver_order=1,
            algorithm_type="dpmsolver++",
            prediction_type=self.student_prediction,
            timestep_spacing="trailing",
            final_sigmas_type="zero",
        )

    def grid(self, steps: int) -> Grid:
        scheduler = self.scheduler(steps)
        scheduler.set_timesteps(steps)
        times, sigmas = scheduler.timesteps, scheduler.sigmas.double()
        if len(times) != steps or len(times.unique()) < steps or times.min() < 0:
            raise TuteeError(f"The teacher's scheduler cannot take {steps:,} steps. Choose other --teacher-steps.")
        alphas = 1 - sigmas if self.betas is None else torch.rsqrt(1 + sigmas.square())
        return Grid(times, alphas, sigmas if self.betas is None else sigmas * alphas)
