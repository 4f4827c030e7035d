import numpy as np
import pytest
import torch
from helpers import sentences, text_model, tokenizer

from tutee.data.inputs import Texts
from tutee.models.packed import FAMILIES
from tutee.students import cut
from tutee.tasks.text import TextClassifier

ROWS = sentences(40).text.tolist()
SINGLES, PAIRS = Texts(np.array(ROWS, object)[:, None]), Texts(np.array([ROWS, ROWS[::-1]], object).T)
PLAIN = ["gpt2", "albert", "deberta-v2", "modernbert"]


def classifier(family, max_length=None, **settings):
    words = tokenizer()
    if family in ("gpt2", "modernbert", "distilbert"):
        words.model_input_names = ["input_ids", "attention_mask"]
    model = text_model(family, initializer_range=0.2, **settings)
    return TextClassifier(model, words, family, torch.device("cpu"), max_length)


def one_by_one(student, inputs):
    rows = (student.tokenizer(*row, return_tensors="pt") for row in inputs.values.tolist())
    return torch.cat([student.model(**row).logits for row in rows])


@pytest.mark.parametrize("inputs", [SINGLES, PAIRS], ids=["singles", "pairs"])
@pytest.mark.parametrize("family", [*FAMILIES, *PLAIN])
def test_batches_give_the_logits_and_gradients_of_each_row_alone(family, inputs):
    student = classifier(family)
    assert student.packs == (family in FAMILIES)
    expected = one_by_one(student, inputs)
    np.testing.assert_allclose(student.logits(inputs), expected.detach(), atol=2e-5)
    batches = student.encode(inputs).batches(np.arange(len(inputs)), None, training=True)
    loss = sum(student(batch).square().sum() for _, batch in batches)
    ours, plain = (
        torch.autograd.grad(value, list(student.parameters()), materialize_grads=True)
        for value in (loss, expected.square().sum())
    )
    torch.testing.assert_close(ours, plain, atol=2e-3, rtol=1e-3)


def test_a_model_that_the_packed_path_would_get_wrong_takes_the_plain_one():
    student = classifier("bert", is_decoder=True)
    student.model.bert.encoder.register_forward_pre_hook(lambda _, args: (args[0].flip(-1), *args[1:]))
    assert not student.packs
    np.testing.assert_allclose(student.logits(SINGLES), one_by_one(student, SINGLES).detach(), atol=2e-5)


def test_truncated_rows_are_exactly_those_over_the_limit():
    assert classifier("bert", 10).truncated(SINGLES).tolist() == [len(text.split()) + 2 > 10 for text in ROWS]


def test_the_fingerprint_follows_weights_tokenizer_and_truncation():
    usual, nudged, retokenized = (classifier("bert") for _ in range(3))
    usual.logits(SINGLES)
    nudged.model.classifier.bias.data += 1e-6
    retokenized.tokenizer = tokenizer(shuffle=True)
    others = [nudged, retokenized, classifier("bert", 10), classifier("bert", hidden_act="relu")]
    assert usual.fingerprint() == classifier("bert").fingerprint()
    assert len({model.fingerprint() for model in (usual, *others)}) == 5


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "gpt2", "modernbert"])
def test_a_cut_student_is_an_ordinary_model_of_its_family(family, tmp_path):
    teacher = classifier(family, layers=4).model
    student = cut.cut(teacher, cut.anatomy_of(teacher).whole._replace(layers=[0, 1]))
    student.save_pretrained(tmp_path)
    loaded, loading = type(teacher).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert (loaded.config.num_hidden_layers, teacher.config.num_hidden_layers) == (2, 4)
    ids = torch.tensor([[2, 7, 9, 3]])
    torch.testing.assert_close(loaded(ids).logits, student(ids).logits)
