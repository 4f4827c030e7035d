"""The size of one step, the loss that is logged, and which checkpoint is kept."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tutee import TuteeError
from tutee.engine.fit import Judgement, Validation, fit
from tutee.engine.objective import Objective, Step
from tutee.engine.optimizers import Recipe
from tutee.models.hardware import Arithmetic

CPU = Arithmetic(torch.device("cpu"), small=True)


class Slopes(Objective):
    """Its loss is 0.3 · 20/2 · a + 0.5 · 40/5 · b, so its gradient is (3, 4) everywhere."""

    def __init__(self, runs_out=False):
        super().__init__()
        self.point, self.weights, self.runs_out = nn.Parameter(torch.ones(2)), {"a": 0.3, "b": 0.5}, runs_out

    def prepare(self, step):
        return Step(["first", "second"], {"a": 2, "b": 5}, rows=2)

    def forward(self, batch):
        if batch == "second" and self.runs_out and self.max_rows is None:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return {"a": 10 * self.point[0], "b": 20 * self.point[1]}


@pytest.mark.parametrize(("clip", "moved"), [(0, [3, 4]), (1, [0.6, 0.8]), (10, [3, 4])])
@pytest.mark.parametrize("runs_out", [False, True])
def test_a_term_counts_by_its_weight_over_its_count_and_clipping_only_shortens(clip, moved, runs_out):
    fit(objective := Slopes(runs_out), Recipe(1, 1.0, "sgd", clip=clip), CPU)
    assert (1 - objective.point).tolist() == pytest.approx(moved)


@pytest.mark.parametrize(("clip", "moved"), [(0, [3, 4]), (1, [0.6, 0.8])])
def test_the_loss_scale_of_fp16_is_undone_before_clipping(clip, moved):
    fit(objective := Slopes(), Recipe(1, 1.0, "sgd", clip=clip), Arithmetic(torch.device("cpu"), precision="fp16"))
    assert (1 - objective.point).tolist() == pytest.approx(moved)


def test_the_logged_loss_is_a_mean_over_steps():
    history = fit(Slopes(), Recipe(60, 1e-12, "sgd"), CPU)
    assert history.losses == [{"step": step, "loss": pytest.approx(7)} for step in range(3, 61, 3)]


@pytest.mark.parametrize("score", [None, 0.5])
def test_of_equal_scores_the_lowest_loss_is_kept(score):
    losses = iter([3, 1, 4, 2])
    validation = Validation(lambda: Judgement(score, next(losses)), 3)
    assert fit(Slopes(), Recipe(3, 0.1, "sgd"), CPU, validation=validation).best_step == 1


def test_another_error_is_not_taken_for_a_lack_of_memory():
    (objective := Slopes()).forward = lambda _: torch.ones(2) @ torch.ones(3)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        fit(objective, Recipe(1, 1.0), CPU)


@pytest.mark.parametrize("checkpoint", [None, Path("state.pt")])
def test_an_overflow_in_the_last_update_is_a_divergence_and_is_not_saved(checkpoint):
    with pytest.raises(TuteeError, match="diverged by step 1"):
        fit(Slopes(), Recipe(1, 1e38, "sgd"), CPU, checkpoint_path=checkpoint, checkpoint_seconds=0)
    assert not Path("state.pt").exists()
