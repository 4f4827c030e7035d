from pathlib import Path

import pytest
import torch
from helpers import QUICK, blobs, mlp, same_weights, sentences, text_model, trained
from safetensors.torch import load_file
from torch import nn
from vision_helpers import convnet, image_model

import tutee
from tutee import TuteeError
from tutee.engine.optimizers import Updater
from tutee.models.taps import Outline, Tap, recording
from tutee.objectives.features import Match, Side, Tutor, WithFeatures
from tutee.objectives.pairing import LayerPair
from tutee.workflows import run_file

TEXT = QUICK | {"steps": 30, "teacher_weight": 1, "validation_share": 0}


@pytest.fixture
def objectives(monkeypatch):
    """Each objective with features, with its unweighted terms at every step."""
    seen, forward = {}, WithFeatures.forward

    def noting(self, batch):
        terms = forward(self, batch)
        shares = zip(self.kinds, len(batch[0].rows) * self.balance, strict=True)
        seen.setdefault(self, []).append({kind: (terms[kind] / share).item() for kind, share in shares})
        return terms

    monkeypatch.setattr(WithFeatures, "forward", noting)
    return seen


def test_all_four_kinds_fall_together_and_leave_nothing_behind(text_teacher, objectives):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    teacher = AutoModelForSequenceClassification.from_pretrained(text_teacher)
    student = (
        text_model("distilbert", 2, hidden_size=16, num_attention_heads=1),
        AutoTokenizer.from_pretrained(text_teacher),
    )
    kinds = ["fitnet", "attention", "hidden", "relations"]
    result = tutee.distill(
        teacher, student, data=sentences(200), features=kinds, out="out", **TEXT | {"steps": 80, "learning_rate": 3e-3}
    )
    (steps,) = objectives.values()
    for kind in kinds:
        assert sum(step[kind] for step in steps[-5:]) < 0.9 * sum(step[kind] for step in steps[:5]), kind
    assert "relations:distilbert.transformer.layer.1=bert.encoder.layer.3" in result.report["features"]
    assert "hidden:distilbert.embeddings=bert.embeddings" in result.report["features"]
    assert load_file("out/model.safetensors").keys() == student[0].state_dict().keys()
    modules = [*teacher.modules(), *result.student.modules()]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def test_terms_are_balanced_whatever_the_scale_of_a_layer(teacher, monkeypatch):
    pulls, step = [], Updater.step

    def noting(self, number):
        pulls.append(torch.cat([p.grad.flatten() for p in self.dense[:1]]))
        step(self, number)

    monkeypatch.setattr(Updater, "step", noting)
    given = {"data": blobs(20)[0], "eval_data": blobs(20, 1), **TEXT, "steps": 1, "clip": 0, "batch_size": 16}
    for more in ({}, {"features": "fitnet"}, {"features": "fitnet", "feature_weight": 3}):
        tutee.distill(teacher, mlp(), **given, **more)
    alone, once, thrice = pulls
    assert 0.3 < (once - alone).norm() / alone.norm() < 3
    assert torch.allclose(thrice - alone, 3 * (once - alone), atol=1e-4)


def test_adapters_train_and_survive_a_kill_and_micro_batches_change_nothing(teacher, objectives, monkeypatch):
    given = {"data": blobs(200), "features": {"fitnet": [("1", "1")]}, **QUICK, "steps": 20}
    whole = tutee.distill(teacher, mlp(), **given).student
    untrained = tutee.distill(teacher, mlp(), **given | {"steps": 1, "learning_rate": 1e-9}).student
    learnt, fresh = (objective.matches for objective in objectives)
    assert not torch.allclose(learnt[0].adapter.weight, fresh[0].adapter.weight, atol=1e-3)
    assert not same_weights(whole, untrained)
    split = tutee.distill(teacher, mlp(), micro_batch_size=50, **given).student
    assert torch.allclose(split[0].weight, whole[0].weight, atol=1e-4)

    step = Updater.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Updater, "step", lambda self, number: step(self, number) if number < 9 else 1 / 0)
        tutee.distill(teacher, mlp(), out="out", checkpoint_seconds=0, **given)
    assert same_weights(tutee.distill(teacher, mlp(), out="out", **given).student, whole)
    assert "fitnet:1=1" in Path("out/run.yaml").read_text()


def test_a_relu_in_place_does_not_overwrite_what_was_read():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True)), torch.randn(4, 8)
    with recording(model, [Tap("0")]) as read:
        model(x)
    assert torch.equal(read[Tap("0")], model[0](x))


def test_attention_scores_are_the_models_own():
    from transformers import AutoModel, LlamaConfig

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = AutoModel.from_config(LlamaConfig(vocab_size=9, num_hidden_layers=2, initializer_range=0.5, **sizes))
    for mask in (torch.ones(2, 6), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])):
        batch, tap = {"input_ids": torch.randint(9, (2, 6)), "attention_mask": mask}, Tap("layers.1", attention=True)
        model.set_attn_implementation("sdpa")
        with recording(model, [tap], then_stop=True) as read:
            model(**batch)
        model.set_attn_implementation("eager")
        assert torch.allclose(
            read[tap].scores().softmax(-1), model(**batch, output_attentions=True).attentions[1], atol=1e-5
        )


def test_blocks_are_found_in_any_module():
    def blocks(model, *shape):
        return Outline(model.eval(), lambda: model(torch.randn(3, *shape))).blocks

    assert blocks(convnet(), 3, 16, 16) == ["2", "6", "7"]
    assert blocks(mlp(), 8) == ["1"]
    assert blocks(image_model("vit"), 3, 16, 16) == ["vit.layers.0", "vit.layers.1"]
    assert [path.split(".")[-1] for path in blocks(image_model("resnet"), 3, 64, 64)] == ["embedder", "0", "resnet"]
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    assert blocks(nn.TransformerEncoder(layer, 2), 5, 8) == ["layers.0", "layers.1"]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("fitnets", "Did you mean fitnet"),
        ("fitnet:1=9", "The teacher runs no layer 9. Its blocks are: 1."),
        ("attention", "needs maps or tokens"),
        ("relations", "does not call scaled_dot_product_attention"),
    ],
)
def test_a_wish_that_cannot_be_met_is_refused_before_the_teacher_is_paid(teacher, features, message):
    with pytest.raises(TuteeError, match=message):
        tutee.distill(teacher, mlp(), data=blobs(100), features=features)
    assert sum(entry["rows"] for entry in tutee.list_cache()) <= 1


def test_different_tokenizers_share_only_pooled_states(text_teacher, text_student):
    with pytest.raises(TuteeError, match="read different ones"):
        tutee.distill(text_teacher, text_student, data=sentences(50), features="attention")
    assert tutee.distill(text_teacher, text_student, data=sentences(50), features="hidden", **TEXT).report["features"]


def test_a_cut_shape_goes_into_the_run_file_and_builds_the_same_student(text_teacher):
    first = tutee.distill(text_teacher, data=sentences(100), student_parameters=9000, out="out", **TEXT)
    assert 6000 < first.student.num_parameters() <= 9000
    assert first.recipe.keys() >= {"kept_layers", "student_width", "student_units"}
    assert same_weights(tutee.train("out/run.yaml", out="again", data=sentences(100)).student, first.student)


def test_an_mlp_is_cut_when_a_size_is_asked_for(teacher):
    result = tutee.distill(teacher, data=blobs(300), student_width=8, out="out", **QUICK)
    assert result.student[0].out_features == 8 and result.report["models"]["student"]["score"] > 0.9
    assert same_weights(tutee.load("out"), result.student)


def test_a_run_that_dropped_its_teacher_repeats():
    x, y = blobs(200)
    teacher = trained(mlp(32), x, (y + 1) % 4)
    result = tutee.distill(teacher, mlp(), data=(x, y), features="fitnet", out="out", **QUICK)
    assert result.report["teacher_weight"] == 0
    again = tutee.train("out/run.yaml", teacher=teacher, student=mlp(), data=(x, y), out="again")
    assert same_weights(again.student, result.student)


def test_torchs_own_transformer_is_read_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    with torch.no_grad(), recording(model, [Tap("layers.0")]) as read:
        model(torch.randn(2, 3, 8), src_key_padding_mask=torch.tensor([[False] * 3, [False, False, True]]))
    assert read[Tap("layers.0")].shape == (2, 3, 8) and torch.backends.mha.get_fastpath_enabled()


def test_a_map_with_as_many_channels_as_rows_keeps_its_axes():
    model = convnet().eval()
    assert Outline(model, lambda: model(torch.randn(2, 3, 8, 12))).arranged(torch.ones(2, 8, 8, 12)).shape[3] == 12


def test_a_run_file_of_the_first_version_keeps_the_first_layers(text_teacher):
    resolved = "task: text-classification\nmixtures: 0\nwarmup: 0.06\nprecision: fp32\nteacher_precision: fp32\n"
    Path("run.yaml").write_text(f"{resolved}student_layers: 3\nsteps: 1\n")
    assert run_file.read("run.yaml")["kept_layers"] == [0, 1, 2]
    result = tutee.train("run.yaml", teacher=text_teacher, data=sentences(50).text)
    assert result.recipe["kept_layers"] == [0, 1, 2]


def test_between_unlike_layers_the_student_gains_nothing_by_blowing_up_its_states():
    model, tap = mlp(), Tap("")
    tutor = Tutor(model, [], print, True, False, [Outline(model, lambda: None)] * 2)
    tokens, maps = 0.1 * torch.randn(16, 5, 8), Side({tap: 9 + torch.randn(16, 4, 3, 3)}, None)
    match = Match(LayerPair("fitnet", tap, tap), tutor, Side({tap: tokens}, None), maps)
    small, large = (match(Side({tap: scale * tokens}, None), maps).mean().item() for scale in (1, 100))
    assert small == pytest.approx(large, rel=0.05) and small < 1
