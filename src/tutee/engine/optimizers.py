"""One update of the weights: schedule, clipping and the optimiser's step."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import GradScaler, Tensor, nn

from tutee import processes
from tutee.models.sharding import in_full, is_sharded, shaped_like

LAZY_FROM_ROWS = 4096


@dataclass(frozen=True)
class Recipe:
    steps: int
    learning_rate: float
    optimizer: str = "adamw"
    schedule: str = "linear"
    warmup: float = 0.0
    weight_decay: float = 0.0
    clip: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, options: Any) -> Self:
        """From anything with attributes of these names."""
        return cls(**{name: getattr(options, name) for name in cls.__dataclass_fields__})

    def rate_at(self, step: int) -> float:
        """The learning rate of a step, counted from 0."""
        rising = int(self.warmup * self.steps)
        if step < rising:
            return self.learning_rate * (step + 1) / rising
        done = (step - rising) / (self.steps - rising)
        shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * shares[self.schedule]


@contextmanager
def lazy_embeddings(model: nn.Module, recipe: Recipe) -> Iterator[None]:
    """Under `lazy-adamw`, large embedding tables get sparse gradients, so a step touches only the rows it used."""
    uses: Counter[Tensor] = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    tables = [
        module
        for module in model.modules()
        if recipe.optimizer == "lazy-adamw"
        and type(module) is nn.Embedding
        and module.num_embeddings >= LAZY_FROM_ROWS
        and not module.sparse
        and module.weight.requires_grad
        and uses[module.weight] == 1
    ]
    for table in tables:
        table.sparse = True
    try:
        yield
    finally:
        for table in tables:
            table.sparse = False


class Updater:
    """The optimisers of one model. Weight decay spares biases, norms and sparse tables."""

    def __init__(self, model: nn.Module, recipe: Recipe, scaler: GradScaler | None = None) -> None:
        """With a `scaler`, a step whose gradient overflowed fp16 is skipped."""
        self.recipe, self.scaler = recipe, scaler
        tables = {module.weight for module in model.modules() if getattr(module, "sparse", False) is True}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.sparse = [parameter for parameter in trained if parameter in tables]
        self.dense = [parameter for parameter in trained if parameter not in tables]
        decayed = [parameter for parameter in self.dense if parameter.ndim > 1 or not recipe.weight_decay]
        spared = [parameter for parameter in self.dense if parameter.ndim <= 1 and recipe.weight_decay]
        groups = [
            {"params": parameters, "weight_decay": decay}
            for parameters, decay in ((decayed, recipe.weight_decay), (spared, 0.0))
            if parameters
        ]
        self.sharded = any(map(is_sharded, trained))
        self.optimizers: list[torch.optim.Optimizer] = []
        if recipe.optimizer == "sgd":
            groups += [{"params": self.sparse}] if self.sparse else []
            self.optimizers.append(torch.optim.SGD(groups, recipe.learning_rate, momentum=0.9))
            return
        if groups:
            adam = torch.optim.Adam if recipe.optimizer == "adam" else torch.optim.AdamW
            # On MPS the fused kernel of older torch ignores the clipping.
            self.optimizers.append(adam(groups, recipe.learning_rate, fused=not self.dense[0].is_mps))
        if self.sparse:
            self.optimizers.append(torch.optim.SparseAdam(self.sparse, recipe.learning_rate))

    def step(self, step: int) -> None:
        if processes.count() > 1 and not self.sharded:
            self._add_up_gradients()
        for optimizer in self.optimizers if self.scaler else ():
            self.scaler.unscale_(optimizer)  # type: ignore[union-attr]
        shrink = self._excess_norm() if self.recipe.clip else None
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.recipe.rate_at(step)
            if shrink is not None:
                self._divide_gradients(optimizer, shrink)
            (partial(self.scaler.step, optimizer) if self.scaler else optimizer.step)()
        if self.scaler:
            self.scaler.update()
        self.forget_gradients()

    def forget_gradients(self) -> None:
        for parameter in (*self.dense, *self.sparse):
            parameter.grad = None

    def _add_up_gradients(self) -> None:
        """Once a step, after all passes. So a process may have no rows, or split its own further, by itself."""
        parameters = [*self.dense, *self.sparse]
        reached = [n for n, total in enumerate(processes.summed(p.grad is not None for p in parameters)) if total]
        gradients = {}
        for number in reached:
            parameter = parameters[number]
            own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            # Only gloo adds sparse tensors.
            gradients[parameter] = own if number < len(self.dense) else own.to_sparse(1).coalesce().cpu()
        processes.add_up(list(gradients.values()))
        for parameter, total in gradients.items():
            parameter.grad = total.to(parameter.device)

    def _excess_norm(self) -> Tensor:
        """How many times the whole gradient's norm exceeds the limit; at least 1."""
        for parameter in self.sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.coalesce()
        gradients = [p.grad for p in (*self.dense, *self.sparse) if p.grad is not None]
        if self.sharded:
            whole: Any = nn.utils.get_total_norm(gradients)
            return (whole.full_tensor() / self.recipe.clip).clamp_min(1.0)
        flat = [(gradient.values() if gradient.is_sparse else gradient).flatten() for gradient in gradients]
        if flat[0].is_cpu:  # where `dot` uses every core and `norm` one
            norm = torch.stack([values.dot(values) for values in flat]).sum().sqrt()
        else:
            norm = nn.utils.get_total_norm(flat)
        return (norm.float() / self.recipe.clip).clamp_min(1.0)

    def _divide_gradients(self, optimizer: torch.optim.Optimizer, divisor: Tensor) -> None:
        # The fused kernel divides on the way, which saves a pass over memory.
        if optimizer.defaults.get("fused") and not (self.scaler or self.sharded):
            optimizer.grad_scale = divisor  # type: ignore[attr-defined]
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.div_(divisor)

    def state_dict(self) -> list[dict[str, Any]]:
        """Whole, so that any number of processes can go on from it."""
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        return (in_full(states) if self.sharded else states) + ([self.scaler.state_dict()] if self.scaler else [])

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        if self.scaler:
            self.scaler.load_state_dict(states.pop())
        for optimizer, state in zip(self.optimizers, states, strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for number, moments in state["state"].items() if self.sharded else ():
                moments.update({name: shaped_like(own, parameters[number]) for name, own in moments.items()})
            optimizer.load_state_dict(state)
