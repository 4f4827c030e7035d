import copy

import pytest
import torch
import transformers
from helpers import same_weights
from torch import nn
from vision_helpers import image_model

from tutee import TuteeError
from tutee.options import TrainOptions
from tutee.students import budget
from tutee.students.anatomy import Shape
from tutee.students.cut import anatomy_of, cut
from tutee.students.importance import dropping_order
from tutee.workflows.shaping import Probe, settle_shape

SIZES = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "pad_token_id": 0}
ENCODER, DECODER = "AutoModelForSequenceClassification", "AutoModelForCausalLM"
TEXT = {
    "bert": (ENCODER, {"intermediate_size": 64}),
    "roberta": ("AutoModelForMaskedLM", {"intermediate_size": 64}),
    "distilbert": (ENCODER, {"hidden_dim": 64}),
    "gpt2": (DECODER, {"bos_token_id": 1, "eos_token_id": 1}),
    "llama": (DECODER, {"intermediate_size": 64, "num_key_value_heads": 2, "tie_word_embeddings": True}),
    "qwen2": (DECODER, {"intermediate_size": 64, "num_key_value_heads": 2}),
    "qwen3": (DECODER, {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}),
    "t5": ("AutoModelForSeq2SeqLM", {"d_ff": 64, "d_kv": 8, "num_decoder_layers": 4, "decoder_start_token_id": 0}),
}
FAMILIES = [*TEXT, "vit", "resnet", "basic resnet", "mlp"]


def model_of(family):
    torch.manual_seed(0)
    if family == "mlp":
        layers = [nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 32)]
        return nn.Sequential(*layers, nn.GELU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 3)).eval()
    if family == "basic resnet":
        return image_model("resnet", layer_type="basic", embedding_size=32)
    if family in TEXT:
        config = transformers.AutoConfig.for_model(family, **SIZES | TEXT[family][1])
        return getattr(transformers, TEXT[family][0]).from_config(config).eval()
    return image_model(family, **{"num_hidden_layers": 4, "num_attention_heads": 4} if family == "vit" else {})


def run(model, family, seed=0):
    random = torch.Generator().manual_seed(seed)
    if family == "mlp":
        return model(torch.randn(64, 8, generator=random))
    if family not in TEXT:
        return model(torch.randn(4, 3, 16, 16, generator=random)).logits
    ids = torch.randint(2, 40, (4, 12), generator=random)
    return model(input_ids=ids, **{"decoder_input_ids": ids} if family == "t5" else {}).logits


def outputs(family):
    return lambda model: (run(model, family, seed) for seed in range(1, 5))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_is_an_ordinary_smaller_model_and_leaves_the_teacher_alone(family, tmp_path):
    teacher = model_of(family)
    before, whole = copy.deepcopy(teacher), anatomy_of(teacher).whole
    student = cut(teacher, Shape([0, 2, 3], whole.width // 2, whole.units // 4), outputs(family))
    assert anatomy_of(student).whole == (range(3), whole.width // 2, whole.units // 4)
    assert run(student, family).shape == run(teacher, family).shape
    with torch.no_grad():
        for parameter in student.parameters():
            parameter += 0.01
    assert same_weights(teacher, before)
    assert all(parameter.grad is None for parameter in teacher.parameters())
    if family != "mlp":
        student.save_pretrained(tmp_path)
        loaded = type(teacher).from_pretrained(tmp_path)
        assert torch.allclose(run(loaded, family), run(student, family), atol=1e-5)


def silence_half(teacher, family):
    """Make every other unit of each group one that nothing reads or writes."""
    anatomy = anatomy_of(teacher)
    blank, rules = anatomy.blank(anatomy.whole.width // 2, anatomy.whole.units // 2).state_dict(), anatomy.rules()
    for name, weight in teacher.named_parameters():
        axis = 0 if family == "gpt2" else 1
        group = anatomy.rule_of(name.rpartition(".")[0], rules).reads
        if weight.ndim > 1 and group != "hidden" and blank[name].shape[axis] < weight.shape[axis]:
            members = anatomy.members(group) or weight.shape[axis]
            weight.data.movedim(axis, 0).unflatten(0, (members, -1))[::2] = 0


@pytest.mark.parametrize("family", FAMILIES)
def test_units_that_nothing_reads_go_first_and_change_nothing(family):
    teacher = model_of(family)
    silence_half(teacher, family)
    whole = anatomy_of(teacher).whole
    shape = whole._replace(units=whole.units // 2) if whole.units else whole._replace(width=whole.width // 2)
    expected = run(teacher, family)
    assert (run(cut(teacher, shape, outputs(family)), family) - expected).norm() <= 1e-4 * expected.norm()
    assert (run(cut(teacher, shape), family) - expected).norm() > 1e-3 * expected.norm()


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama", "vit"])
def test_the_heads_that_are_read_are_kept_whole(family):
    teacher = model_of(family)
    silence_half(teacher, family)
    anatomy = anatomy_of(teacher)
    student = cut(teacher, anatomy.whole._replace(width=16), outputs(family))
    name = next(n for n in teacher.state_dict() if n.endswith(("value.weight", "c_attn.weight", "v_proj.weight")))
    theirs, own = (model.state_dict()[name] for model in (teacher, student))
    # Refitting changes the values, but each kept row stays closest to the row that it came from.
    first = next(
        n
        for n in teacher.state_dict()
        if n.endswith(("word_embeddings.weight", "wte.weight", "tokens.weight", "position_embeddings"))
    )
    hidden = torch.cdist(*(model.state_dict()[first].flatten(0, -2).T for model in (student, teacher))).argmin(1)
    theirs, own = (theirs.T, own.T) if family == "gpt2" else (theirs, own)
    sources = (nn.functional.normalize(own) @ nn.functional.normalize(theirs[:, hidden]).T).argmax(1)
    assert (sources // 8 % 2 == 1).float().mean() > 0.9


def test_what_a_dropped_unit_gave_is_put_on_its_twin():
    teacher = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    with torch.no_grad():
        teacher[0].weight[7], teacher[0].bias[7] = teacher[0].weight[0], teacher[0].bias[0]
        teacher[2].weight.copy_(torch.ones(3, 8).index_fill(1, torch.tensor([7]), 0.2))
    student = cut(teacher, Shape([0], 7, 0), outputs("mlp"))
    lost = 0.2 * teacher[:2](torch.randn(64, 8, generator=torch.Generator().manual_seed(0)))[:, 7]
    assert (run(student, "mlp") - run(teacher, "mlp"))[:, 0].norm() < 0.1 * lost.norm()


def test_the_layer_that_does_nothing_goes_first():
    teacher = model_of("llama")
    for layer in (teacher.model.layers[2].self_attn.o_proj, teacher.model.layers[2].mlp.down_proj):
        layer.weight.data.zero_()
    expected = run(teacher, "llama")
    assert dropping_order(anatomy_of(teacher), lambda model: (run(model, "llama") - expected).norm(), 3) == [2]


@pytest.mark.parametrize("speedup", [1.3, 2, 4, 8, 30])
def test_the_shape_meets_the_budget_and_little_more(speedup):
    with torch.device("meta"):
        anatomy = anatomy_of(transformers.BertModel(transformers.BertConfig()))

    def cost(shape):
        return len(shape.layers) * shape.width * (4 * shape.width + 2 * shape.units)

    shapes = list(budget.shapes(anatomy, lambda own: cost(anatomy.whole) / cost(own) >= speedup, 1 / 3))
    assert shapes and all(speedup <= cost(anatomy.whole) / cost(shape) < 1.15 * speedup for shape in shapes)
    assert len({len(shape.layers) for shape in shapes}) == len(shapes) >= min(3, int(speedup)) - (speedup > 10)
    assert not list(budget.shapes(anatomy, lambda own: False, 1 / 3))


def test_other_families_lose_only_depth(tmp_path):
    teacher = image_model("dinov2", head=False, num_hidden_layers=4)
    anatomy = anatomy_of(teacher)
    assert list(budget.shapes(anatomy, lambda shape: len(shape.layers) <= 2, 1 / 3)) == [((0, 1), 0, 0)]
    cut(teacher, Shape([0, 3], 0, 0)).save_pretrained(tmp_path)
    assert len(transformers.AutoModel.from_pretrained(tmp_path).encoder.layer) == 2
    with pytest.raises(TuteeError, match="--student-width cannot be cut in a Dinov2Model"):
        anatomy.check(Shape([0], 16, 0))
    with pytest.raises(TuteeError, match="Name one with --student"):
        anatomy_of(nn.Conv2d(1, 1, 1))
    with pytest.raises(TuteeError, match="Name one with --student"), torch.device("meta"):
        anatomy_of(transformers.SwinModel(transformers.SwinConfig()))


def test_a_width_must_hold_whole_heads():
    with pytest.raises(TuteeError, match="The nearest are 8, 16, 24, 32"):
        anatomy_of(model_of("bert")).check(Shape([0], 20, 16))


@pytest.mark.parametrize(("matters", "depth"), [("num_hidden_layers", 4), ("hidden_size", 2)])
def test_of_the_shapes_that_fit_the_one_nearest_to_the_teacher_is_taken(matters, depth):
    def speedup(model):
        return 4 * 32 / model.config.num_hidden_layers / model.config.hidden_size

    probe = Probe(speedup, lambda model: -getattr(model.config, matters), outputs("bert"), 1 / 3, tries=3)
    settled = settle_shape(model_of("bert"), probe, TrainOptions(teacher="", data="", speedup=2), print)
    assert (len(settled.kept_layers), settled.student_width) == (depth, 64 // depth)
