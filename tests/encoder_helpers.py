"""Small taggers and embedding models, made on the spot."""

import random

import torch
from helpers import BAD, FILLERS, GOOD, text_model, tokenizer
from torch import nn

TAGS = ("O", "B-GOOD", "I-GOOD", "B-BAD", "I-BAD")


def tagged(rows, seed=0):
    """Distinct sentences in which a run of good or of bad words is an entity."""
    draw, found = random.Random(seed), {}
    while len(found) < rows:
        words, tags = [], []
        for _ in range(draw.randint(1, 3)):
            kind, size = draw.choice(["GOOD", "BAD"]), draw.randint(1, 2)
            fillers = draw.choices(FILLERS, k=draw.randint(1, 3))
            words += fillers + draw.choices(GOOD if kind == "GOOD" else BAD, k=size)
            tags += ["O"] * len(fillers) + [f"B-{kind}", f"I-{kind}"][:size]
        found[" ".join(words)] = {"tokens": words, "ner_tags": tags}
    return list(found.values())


def conll(rows, separator=" "):
    return "\n".join("".join(f"{w}{separator}{t}\n" for w, t in zip(*row.values(), strict=True)) for row in rows)


def save_tagger(folder):
    from transformers import AutoModelForTokenClassification

    config, words, rows = text_model("bert", 3, TAGS).config, tokenizer(), tagged(150, seed=99)
    model = AutoModelForTokenClassification.from_config(config).eval()
    batch = words([" ".join(row["tokens"]) for row in rows], padding=True, return_tensors="pt")
    labels = [torch.tensor([-100, *map(TAGS.index, row["ner_tags"]), -100]) for row in rows]
    labels, optimizer = nn.utils.rnn.pad_sequence(labels, True, -100), torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def letters_tokenizer():
    """It spells every word, so a word is many tokens."""
    from transformers import BertTokenizer

    letters = sorted(set("".join(GOOD + BAD + FILLERS)))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    return BertTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, model_max_length=48)


def save_embedder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize

    text_model("bert", 3).base_model.save_pretrained(folder / "bare")
    tokenizer().save_pretrained(folder / "bare")
    model = SentenceTransformer(str(folder / "bare"), prompts={"query": "one ", "document": "two "})
    model.append(Normalize())
    model.save(str(folder / "model"), create_model_card=False)
    return str(folder / "model")
