from pathlib import Path

import gguf
import pytest
import torch
from language_helpers import model_and_tokenizer, saved, tokenizer

import tutee
from tutee import TuteeError


@pytest.mark.parametrize(("family", "spaces"), [("llama", False), ("llama", True), ("qwen2", False)])
def test_transformers_reads_the_file_back_to_the_same_logits(family, spaces):
    from transformers import AutoModelForCausalLM

    model, words = model_and_tokenizer(family, words=tokenizer(spaces=spaces))
    assert tutee.export((model, words), "model.gguf")["agreement"] >= 0.98
    loaded, ids = (
        AutoModelForCausalLM.from_pretrained(".", gguf_file="model.gguf", dtype="float32"),
        torch.arange(6, 40)[None],
    )
    assert torch.allclose(loaded(ids).logits, model(ids).logits, atol=0.01)
    fields = gguf.GGUFReader("model.gguf").fields
    assert fields["tokenizer.chat_template"].contents() == words.chat_template
    assert fields["tokenizer.ggml.eot_token_id"].contents() == words.convert_tokens_to_ids("<|end|>")


def test_int8_is_smaller_and_only_an_own_file_is_replaced(chat_teacher):
    half = tutee.export(chat_teacher, "model.gguf", format="gguf")
    with pytest.raises(TuteeError, match="holds an earlier export"):
        tutee.export(chat_teacher, "model.gguf")
    assert tutee.export(chat_teacher, "model.gguf", int8=True, overwrite=True)["bytes"]["gguf"] < half["bytes"]["gguf"]
    Path("mine.gguf").write_bytes(b"GGUF of my own")
    with pytest.raises(TuteeError, match="did not write it"):
        tutee.export(chat_teacher, "mine.gguf", overwrite=True)


def test_weights_that_overflow_and_other_families_are_refused(tmp_path):
    model, words = model_and_tokenizer("llama")
    model.model.layers[0].mlp.down_proj.weight.data *= 1e7
    with pytest.raises(TuteeError, match="was not written"):
        tutee.export((model, words), "model.gguf")
    with pytest.raises(TuteeError, match="is a gpt2 model"):
        tutee.export(saved(tmp_path / "gpt", model_and_tokenizer("gpt2")), "model.gguf")
    assert not list(Path().glob("*.gguf"))
