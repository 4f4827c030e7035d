"""Small data and models, made on the spot."""

import random

import numpy as np
import pandas as pd
import torch
from torch import nn

GOOD, BAD = ["good", "great", "fine", "lovely"], ["bad", "awful", "poor", "dull"]
FILLERS = ["the", "a", "film", "plot", "was", "very", "quite", "and", "story", "it", "of", "one", "two", "so"]
CLASSES = ("NEGATIVE", "POSITIVE")
QUICK = {"steps": 150, "control": False, "mixtures": 0, "quiet": True}


def blobs(rows, seed=0, classes=4, spread=0.8):
    """Points in 8 dimensions around a centre for each class."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(classes, (rows,), generator=generator)
    return 3 * torch.eye(8)[y] + spread * torch.randn(rows, 8, generator=generator), y


def mlp(width=8, outputs=4, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, outputs))


def trained(model, x, y, steps=100):
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def sentences(rows, seed=0):
    """Distinct texts in which one word gives the label away."""
    draw, found = random.Random(seed), {}
    while len(found) < rows:
        positive = draw.random() < 0.5
        words = draw.choices(FILLERS, k=draw.randint(3, 12))
        words.insert(draw.randint(0, len(words)), draw.choice(GOOD if positive else BAD))
        found[" ".join(words)] = "positive" if positive else "negative"
    return pd.DataFrame({"text": list(found), "label": list(found.values())})


def tokenizer(shuffle=False):
    from transformers import BertTokenizer

    words = GOOD + BAD + FILLERS
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(words[::-1] if shuffle else words)]
    return BertTokenizer(vocab={word: index for index, word in enumerate(words)}, model_max_length=48)


def text_model(family, layers=2, classes=CLASSES, **settings):
    from transformers import AutoConfig, AutoModelForSequenceClassification

    torch.manual_seed(0)
    width = {"distilbert": {"hidden_dim": 64}, "gpt2": {}}.get(family, {"intermediate_size": 64})
    names = {"id2label": dict(enumerate(classes))} if classes else {}
    sizes = {"vocab_size": 32, "hidden_size": 32, "num_attention_heads": 2, "max_position_embeddings": 64}
    config = AutoConfig.for_model(family, num_hidden_layers=layers, pad_token_id=0, **sizes | width | names | settings)
    return AutoModelForSequenceClassification.from_config(config).eval()


def save_text_model(folder, family, learn=None, shuffle=False, **settings):
    model, words = text_model(family, **settings), tokenizer(shuffle)
    if learn is not None:
        batch = words(learn.text.tolist(), padding=True, return_tensors="pt")
        labels = torch.tensor((learn.label == "positive").to_numpy()).long()
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(**batch).logits, labels).backward()
            optimizer.step()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def customers(rows, seed=0):
    """Numbers, categories and gaps. The country NA is Namibia, and a branch is a code."""
    draw = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": draw.integers(18, 80, rows),
            "spend": np.where(draw.random(rows) < 0.1, np.nan, draw.gamma(2, 50, rows).round(2)),
            "country": draw.choice(["NA", "DE", "FR"], rows),
            "branch": draw.choice(["1", "2", "30"], rows),
        }
    )
    leaves = (frame.age > 55) | ((frame.country == "NA") & (frame.branch == "30")) | frame.spend.isna()
    return frame.assign(label=np.where(leaves, "leaves", "stays"))


def customer_forest():
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    rows = customers(600, seed=99)
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["country", "branch"]), remainder="passthrough"
    )
    return make_pipeline(encode, RandomForestClassifier(20, random_state=0)).fit(rows.drop(columns="label"), rows.label)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 4)

    def forward(self, left, right):
        return {"logits": self.layer(torch.cat([left, right], 1))}


def blob_teacher():
    return trained(mlp(64), *blobs(600, seed=99))


def student_with_dropout():
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.ReLU(), nn.Linear(16, 4))
