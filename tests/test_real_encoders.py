"""Real checkpoints give what their own libraries give."""

import numpy as np
import pytest
import torch
from vision_helpers import picture

import tutee

pytestmark = pytest.mark.real


def test_a_real_tagger_finds_what_its_pipeline_finds():
    from transformers import pipeline

    name, text = "dslim/bert-base-NER", "Angela Merkel met the board of Siemens in São Paulo."
    theirs = pipeline("token-classification", name, aggregation_strategy="first")(text)
    found = [(entity["start"], entity["end"], entity["type"]) for entity in tutee.predict(name, [text])[0]["entities"]]
    assert found == [(entity["start"], entity["end"], entity["entity_group"]) for entity in theirs] and len(found) == 3


def test_a_real_embedder_and_a_real_reranker_give_their_librarys_numbers():
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = ["How tall is it?", "The tower is 300 metres tall."]
    name = "intfloat/e5-small-v2"
    found = [line["embedding"] for line in tutee.predict(name, texts, query_prefix="query: ")]
    assert np.allclose(found, SentenceTransformer(name).encode(texts, prompt="query: "), atol=1e-4)
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert tutee.predict(name, [tuple(texts)])[0]["score"] == pytest.approx(
        CrossEncoder(name).predict([texts])[0], abs=1e-3
    )


def test_a_real_backbone_is_cut_and_loads_alone():
    from transformers import AutoModel

    images = [picture("red", seed, (200, 160)) for seed in range(8)]
    given = {"kept_layers": [0, 1], "steps": 1, "teacher_precision": "fp32"}
    result = tutee.distill("facebook/dinov2-small", data=images, out="out", **given)
    with torch.no_grad():
        vector = AutoModel.from_pretrained("out")(**result.tokenizer(images[0], return_tensors="pt")).pooler_output[0]
    assert np.allclose(tutee.predict("out", images[:1])[0]["embedding"], vector, atol=1e-3)
