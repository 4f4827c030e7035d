import copy
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import blobs, mlp, same_weights, student_with_dropout
from torch import nn

from tutee import TuteeError
from tutee.engine.fit import Judgement, Validation, fit
from tutee.engine.objective import Objective, Step
from tutee.engine.optimizers import Recipe
from tutee.models.hardware import Arithmetic

CPU = Arithmetic(torch.device("cpu"), small=True)
X, Y = blobs(60)


class Labels(Objective):
    def __init__(self, model, pieces=(60,), at_step=None, x=X):
        super().__init__()
        self.model, self.pieces, self.at_step, self.x, self.weights = model, pieces, at_step, x, {"hard": 1.0}

    def prepare(self, step):
        if self.at_step:
            self.at_step(step)
        return Step(torch.arange(60).split(list(self.pieces)), {"hard": 60})

    def forward(self, rows):
        return {"hard": nn.functional.cross_entropy(self.model(self.x[rows]), Y[rows], reduction="sum")}


@pytest.mark.parametrize("name", ["adamw", "adam", "sgd"])
def test_it_matches_a_plain_loop_with_clipping_and_a_schedule(name):
    recipe, ours, plain = Recipe(20, 0.05, name, "cosine", warmup=0.2, weight_decay=0.1, clip=0.3), mlp(), mlp()
    fit(Labels(ours), recipe, CPU)
    groups = [{"params": [p for p in plain.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (2, 1)]
    kinds = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": lambda g: torch.optim.SGD(g, momentum=0.9)}
    optimizer = kinds[name](groups)
    for step in range(20):
        for group in optimizer.param_groups:
            group["lr"] = recipe.rate_at(step)
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(X), Y).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)


def test_the_rate_rises_then_falls():
    assert [Recipe(6, 1.0, warmup=0.34).rate_at(step) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


def test_uneven_micro_batches_give_the_same_weights():
    whole, split = mlp(), mlp()
    fit(Labels(whole), Recipe(20, 0.1, "sgd"), CPU)
    fit(Labels(split, pieces=(1, 50, 9)), Recipe(20, 0.1, "sgd"), CPU)
    torch.testing.assert_close(whole.state_dict(), split.state_dict())


def test_lazy_adamw_moves_only_the_embeddings_that_were_used():
    model, ids = nn.Sequential(nn.Embedding(5000, 4)), Y + 100
    before = model[0].weight.detach().clone()
    fit(Labels(model, x=ids), Recipe(5, 0.1, "lazy-adamw", weight_decay=0.1, clip=1.0), CPU)
    assert (model[0].weight != before).any(1).nonzero().flatten().tolist() == [100, 101, 102, 103]
    assert not model[0].sparse


@pytest.mark.parametrize(("scores", "best_step"), [([9, 1, 2, 3, 4], 0), ([1, 2, 9, 3, 4], 10)])
def test_the_best_weights_are_kept_and_the_start_counts(scores, best_step):
    model, seen = mlp(), []

    def judge():
        seen.append(copy.deepcopy(model))
        assert not model.training
        return Judgement(scores[len(seen) - 1], 0.0)

    history = fit(Labels(model), Recipe(20, 0.1), CPU, validation=Validation(judge, 4))
    assert history.best_step == best_step
    assert same_weights(model, seen[best_step // 5])


def test_patience_ends_a_run_that_no_longer_improves():
    scores = iter([1, 5, 4, 3, 9])
    validation = Validation(lambda: Judgement(next(scores), 0.0), 10, patience=2)
    assert fit(Labels(mlp()), Recipe(100, 0.1), CPU, validation=validation).step == 30


def run(at_step=None, **options):
    torch.manual_seed(0)
    model = student_with_dropout()
    validation = Validation(lambda: Judgement(None, nn.functional.cross_entropy(model(X), Y).item()), 5)
    history = fit(Labels(model, at_step=at_step), Recipe(30, 0.05, clip=1.0), CPU, validation=validation, **options)
    return model, history


def test_ctrl_c_checkpoints_and_the_next_call_ends_at_the_same_weights():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell turns it off for a job in the background
    with pytest.raises(KeyboardInterrupt):
        run(lambda step: step == 12 and os.kill(os.getpid(), signal.SIGINT), checkpoint_path=Path("state.pt"))
    steps = []
    (resumed, history), (unbroken, expected) = run(steps.append, checkpoint_path=Path("state.pt")), run()
    assert steps == list(range(13, 30))
    assert same_weights(resumed, unbroken)
    assert (history.losses, history.validations) == (expected.losses, expected.validations)


def test_a_damaged_checkpoint_is_not_trusted():
    path = Path("state.pt")
    model, _ = run(checkpoint_path=path)
    content = bytearray(path.read_bytes())
    content[content.index(model[0].weight.detach().numpy().tobytes()) + 3] ^= 0xFF
    path.write_bytes(content)
    assert same_weights(run(checkpoint_path=path)[0], model)


def test_divergence_is_an_error():
    with pytest.raises(TuteeError, match=r"diverged.*--learning-rate"):
        fit(Labels(mlp()), Recipe(40, 1e20, "sgd"), CPU)
