"""Each objective's terms on one step, against the formula written out."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import blobs, mlp
from language_helpers import own_logits, wrapped
from torch import nn
from torch.nn import functional

from tutee import losses
from tutee.data.batching import Sampler, Stream
from tutee.data.examples import Pair, continuation, tokens
from tutee.models.denoiser import Condition, Denoiser
from tutee.models.hardware import Arithmetic
from tutee.models.schedules import Grid
from tutee.objectives import moving_average, progressive
from tutee.objectives.exits import DeepToShallow
from tutee.objectives.on_policy import OnPolicy
from tutee.objectives.soft_targets import NumberTargets, SoftTargets, Targets
from tutee.objectives.token_targets import Mix, TokenTargets
from tutee.teachers import targets as kept
from tutee.teachers.language import LanguageTeacher

CPU = torch.device("cpu")
X, TEACHER = blobs(12)[0], blobs(12, seed=1)[0][:, :4]
LABELS, WEIGHTS = torch.tensor([0, 3, 1] + [-1] * 9), torch.linspace(0.5, 2, 12)
ALL_ROWS = Sampler(np.arange(3), np.arange(3, 12), 12, 0)
EXAMPLES = [continuation([tokens([7, 8])], [tokens(answer)]) for answer in ([20, 21, 22], [30, 31])]
NEXT = torch.tensor([20, 21, 22, 30, 31])
close = torch.testing.assert_close


def means(objective, step=0):
    """Each term over its count, before its weight."""
    own = objective.prepare(step)
    terms = [objective(batch) for batch in own.batches]
    return {name: sum(part[name] for part in terms) / count for name, count in own.counts.items()}


def batches(rows, _):
    yield np.arange(len(rows)), X[rows]


def hard(logits):
    return functional.cross_entropy(logits[:3], LABELS[:3], reduction="none") @ WEIGHTS[:3] / WEIGHTS[:3].sum()


def test_rows_count_by_their_weights_in_training_and_in_validation():
    model, targets = mlp(), Targets(TEACHER, LABELS, WEIGHTS, 2, "dkd", 0.3)
    logits = model(X)
    expected = {"hard": hard(logits), "soft": 4 * losses.dkd(logits, TEACHER, 2, LABELS) @ WEIGHTS / WEIGHTS.sum()}
    close(means(SoftTargets(model, batches, ALL_ROWS, targets)), expected)
    mixed = 0.7 * expected["hard"] + 0.3 * expected["soft"]
    assert targets.mean_loss(logits.detach().numpy(), np.arange(12)) == pytest.approx(mixed.item())


def test_a_labelled_row_that_every_step_sees_counts_in_the_soft_term_as_one_of_all():
    model, sampler = mlp(), Sampler(np.arange(1), np.arange(1, 10), 4, 0)
    objective = SoftTargets(model, batches, sampler, Targets(TEACHER, LABELS, torch.ones(12), 1, "forward-kl", 0.5))
    epoch = sum(means(objective, step)["soft"] for step in range(3)) / 3
    close(epoch, losses.forward_kl(model(X), TEACHER)[:10].mean())


def test_numbers_are_compared_in_units_of_the_teachers_variance_and_a_gap_costs_nothing():
    targets = NumberTargets(torch.tensor([[0.0], [4.0]]), torch.tensor([5.0, torch.nan]), torch.ones(2), 1, "", 0.5)
    terms = targets.terms(torch.tensor([[1.0], [2.0]]), torch.arange(2))
    close(terms, {"hard": torch.tensor([16.0, 0]) / 8, "soft": torch.tensor([1.0, 4]) / 8})


def test_early_exits_learn_from_the_last_which_learns_from_the_labels_alone():
    outputs = torch.randn(3, 12, 4, requires_grad=True)
    objective = DeepToShallow(lambda _: outputs, batches, ALL_ROWS, Targets(TEACHER, LABELS, WEIGHTS, 2, "jsd", 0.3))
    found = sum(objective.weights[name] * term for name, term in means(objective).items())
    soft = [4 * losses.jsd(own, outputs[2].detach(), 2) @ WEIGHTS / WEIGHTS.sum() for own in outputs[:2]]
    expected = (hard(outputs[2]) + 0.7 * (hard(outputs[0]) + hard(outputs[1])) + 0.3 * sum(soft)) / 3
    close(found, expected)
    close(*(torch.autograd.grad(own, outputs) for own in (found, expected)))


def test_mean_teacher_aligns_sharpens_and_ramps_up_the_averages_answers():
    shares, said = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0.1, 0.2, 0.2, 0.5]])
    objective = moving_average.MeanTeacher(mlp(), lambda rows, _, strong: X[rows] + strong, ALL_ROWS, 0.9, 20, 0)
    objective.configure(LABELS, WEIGHTS, shares, 0.5).said.copy_(said)
    logits, answers = mlp()(X + 1), mlp()(X).softmax(1).detach()
    sharp = (answers * shares / said).square()
    soft = functional.cross_entropy(logits, sharp / sharp.sum(1, keepdim=True))
    close(means(objective, step=3), {"hard": hard(logits), "soft": 3 / 6 * soft})
    objective.after_step(3)
    close(objective.said, 0.9 * said + 0.1 * answers.mean(0))


@pytest.mark.parametrize("method", ["Dino", "Byol"])
def test_each_view_learns_from_the_averages_answer_to_the_other(method):
    model = moving_average.Projected(mlp(), 4, CPU, prototypes=method == "Dino")
    objective = getattr(moving_average, method)(model, None, ALL_ROWS, 0.9, 20, 0)
    objective.seen, views = [], (X, X.flip(1))

    def loss(own, theirs):
        if method == "Dino":
            return losses.dino_loss(model(own), model(theirs), objective.centre).sum()
        return losses.byol_loss(objective.predictor(model(own)), model(theirs)).sum()

    found = objective(moving_average.Batch(views, np.arange(12), 0))["views"]
    close(found, loss(*views) + loss(*views[::-1]))


def test_a_stage_noises_rows_to_their_level_and_its_student_has_no_dropout(monkeypatch):
    monkeypatch.setattr(progressive, "noise", lambda shape, seeds: torch.ones(len(seeds), *shape))
    sigmas = [torch.linspace(0.8, 0, steps + 1) for steps in (2, 4)]
    grids = [Grid(own[:-1], 1 - own, own) for own in sigmas]
    model = Denoiser(nn.Dropout(), lambda network, z, *_: network(z), "flow", Arithmetic(CPU))
    stream = Stream(np.arange(12), 12, (0,))
    objective = progressive.Progressive(model, model, grids, lambda rows: (X[rows], Condition()), stream).train()
    (batch,) = objective.prepare(0).batches
    assert sorted(batch.times.tolist()) == pytest.approx([0.4] * 6 + [0.8] * 6)
    close(batch.z, X.lerp(torch.ones(8), batch.times[:, None]))
    assert not model.network.training


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A student, a teacher, and the logits of each."""
    student, other = wrapped("llama"), wrapped("llama", seed=1)
    teacher = LanguageTeacher(lambda: other, tmp_path_factory.mktemp("targets"))
    teacher.settle("fp32", [], None)
    with torch.no_grad():
        return student, teacher, own_logits(student, EXAMPLES), own_logits(other, EXAMPLES), other


def token_means(student, teacher, mix):
    return means(TokenTargets(student, teacher, mix, lambda _: [Pair(own, own) for own in EXAMPLES], None))


def test_the_terms_of_a_language_model_are_means_over_its_supervised_tokens(models):
    student, teacher, own, theirs, other = models
    soft = 4 * losses.forward_kl(own / 2, theirs / 2).mean()
    cosine = losses.cosine_loss(student(EXAMPLES)[1], other(EXAMPLES)[1]).mean()
    expected = {"tokens": 0.7 * functional.cross_entropy(own, NEXT) + 0.3 * soft, "cosine": cosine}
    close(token_means(student, teacher, Mix(0.3, 2, cosine_weight=0.5)), expected)


def test_a_servers_likeliest_tokens_have_the_teachers_share(models):
    student, _, own, theirs, _ = models
    log_p, ids = theirs.log_softmax(1).topk(3)
    server = SimpleNamespace(targets=lambda *_: kept.Targets(torch.cat([ids, log_p], 1)))
    soft = losses.forward_kl(*losses.top_k_buckets(own, ids, log_p)).mean()
    found = token_means(student, server, Mix(0.3, form=kept.Form(kept.LIKELIEST)))
    close(found, {"tokens": 0.7 * functional.cross_entropy(own, NEXT) + 0.3 * soft})


def test_a_stale_draws_importance_is_clipped_and_the_reward_stays_out_of_the_logged_loss(models):
    student, teacher, own, theirs, _ = models
    objective = OnPolicy(None, student, teacher, Mix(1.0, loss="reverse-kl"), None, None)
    pairs = [Pair(row, row, None, np.full(len(row.labels), -30, np.float32)) for row in EXAMPLES]
    (batch,) = objective.step_of(pairs, objective.mix).batches
    close(objective(batch)["tokens"], losses.reverse_kl(own, theirs).sum() / 0.8)
