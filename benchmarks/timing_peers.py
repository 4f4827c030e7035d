"""What `timings.py` sets beside Tutee: the same jobs, by the fastest plain use of other libraries that we know.

Each function imports what it needs, and returns the job. So its imports count in the shell and not in Python.
"""

import json
import sys
import time
from pathlib import Path


def _print(rows):
    sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)


def _by_length(texts, size):
    order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def _logits(model, tokenizer, texts, bf16=False):
    import torch

    logits = torch.empty(len(texts), model.config.num_labels)
    with torch.no_grad(), torch.autocast("cpu", enabled=bf16):
        for rows in _by_length(texts, 64):
            batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
            logits[rows] = model(**batch).logits.float()
    return logits


def _scores(truth, predicted):
    """With a bootstrap interval."""
    import numpy as np
    from sklearn.metrics import classification_report

    right = np.random.default_rng(0).binomial(len(truth), (truth == predicted).mean(), 2000) / len(truth)
    print(classification_report(truth, predicted, zero_division=0), np.quantile(right, (0.025, 0.975)))


def start():
    import pandas  # noqa: F401
    import torch  # noqa: F401

    return lambda: None


def click():
    import click  # noqa: F401
    from pydantic import BaseModel  # noqa: F401

    return lambda: None


def arrow():
    import pyarrow  # noqa: F401

    return click()


def table(model, data, scored=False):
    """pandas, and the saved model's own code."""
    import numpy as np
    import pandas as pd

    sys.path.append(model)
    from mlp import MLP

    if scored:
        import sklearn.metrics  # noqa: F401

    def job():
        rows, network = pd.read_csv(data, engine="pyarrow"), MLP.load(model)
        chances = np.concatenate([network.predict_proba(rows[at : at + 4096]) for at in range(0, len(rows), 4096)])
        names = pd.Series(network.classes)[chances.argmax(1)].to_numpy()
        if scored:
            return _scores(rows.label.to_numpy(), names)
        return _print({"label": a, "confidence": b} for a, b in zip(names, chances.max(1).tolist(), strict=True))

    return job


def classify(model, data, scored=False):
    """transformers, in batches of like length."""
    import pandas as pd
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    def job():
        rows, network = pd.read_csv(data), AutoModelForSequenceClassification.from_pretrained(model)
        sure, chosen = _logits(network, AutoTokenizer.from_pretrained(model), rows.text.tolist()).softmax(1).max(1)
        names = pd.Series(chosen).map(network.config.id2label).to_numpy()
        if scored:
            return _scores(rows.label.to_numpy(), names)
        return _print({"label": a, "confidence": b} for a, b in zip(names, sure.tolist(), strict=True))

    return job


def train(teacher, student, data, out):
    """A hand-written loop: the teacher once in bf16, then one epoch in bf16 on batches of like length."""
    import random

    import pandas as pd
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    def job():
        texts = pd.read_csv(data).text.tolist()
        large, small = (AutoModelForSequenceClassification.from_pretrained(own) for own in (teacher, student))
        theirs, tokenizer = (AutoTokenizer.from_pretrained(own) for own in (teacher, student))
        began = time.perf_counter()
        targets = (_logits(large, theirs, texts, bf16=True) / 4).softmax(1)
        asked, held = time.perf_counter(), min(2000, len(texts) // 5)
        optimizer, batches = torch.optim.AdamW(small.parameters(), 1e-4, fused=True), _by_length(texts[held:], 32)
        for rows in random.sample(batches, len(batches)):
            batch = tokenizer([texts[held + row] for row in rows], padding=True, return_tensors="pt")
            with torch.autocast("cpu"):
                logits = small(**batch).logits.float()
            torch.nn.functional.cross_entropy(logits / 4, targets[held:][rows]).backward()
            torch.nn.utils.clip_grad_norm_(small.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        parts = {"teacher": asked - began, "train": time.perf_counter() - asked}
        _scores(targets[:held].argmax(1).numpy(), _logits(small, tokenizer, texts[:held]).argmax(1).numpy())
        small.save_pretrained(out)
        tokenizer.save_pretrained(out)
        return parts

    return job


def tag(model, data):
    import pandas as pd
    from transformers import pipeline

    def job():
        texts = sorted(pd.read_csv(data).text, key=len)
        found = pipeline("token-classification", model, aggregation_strategy="first")(texts, batch_size=64)
        _print([entity["word"] for entity in row] for row in found)

    return job


def embed(model, data):
    import pandas as pd
    from sentence_transformers import SentenceTransformer

    return lambda: _print(SentenceTransformer(model).encode(pd.read_csv(data).text.tolist(), batch_size=64).tolist())


def see(model, data):
    from transformers import pipeline

    paths = sorted(map(str, Path(data).glob("*.jpg")))
    return lambda: _print(pipeline("image-classification", model)(paths, batch_size=8, top_k=1))


def write(model, data, new_tokens):
    """`generate` in bf16, in batches of 64."""
    import pandas as pd
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def job():
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
        tokenizer, texts = AutoTokenizer.from_pretrained(model, padding_side="left"), pd.read_csv(data).prompt.tolist()
        for rows in _by_length(texts, 64):
            chats = [[{"role": "user", "content": texts[row]}] for row in rows]
            batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
            answers = network.generate(**batch, max_new_tokens=new_tokens, do_sample=False)
            _print(tokenizer.batch_decode(answers[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))

    return job


def onnx(model, data, out):
    """`torch.onnx.export`, and both models on the same rows."""
    import onnxruntime
    import onnxscript  # noqa: F401
    import pandas as pd
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    def job():
        network, texts = AutoModelForSequenceClassification.from_pretrained(model), pd.read_csv(data).text.tolist()
        tokenizer = AutoTokenizer.from_pretrained(model)
        example = dict(tokenizer(texts[:3], padding=True, return_token_type_ids=False, return_tensors="pt"))
        shapes = {name: {0: "rows", 1: "tokens"} for name in example}
        torch.onnx.export(network, (), out, kwargs=example, dynamic_shapes=shapes, external_data=False, verbose=False)
        session, expected = onnxruntime.InferenceSession(out), _logits(network, tokenizer, texts)
        for rows in _by_length(texts, 64):
            batch = tokenizer([texts[row] for row in rows], padding=True, return_tensors="np")
            print(abs(session.run(None, {name: batch[name] for name in example})[0] - expected[rows].numpy()).max())

    return job


def gguf(model, out):
    """The floor: load the weights and write them in fp16, with no tokenizer and no check."""
    import gguf
    from transformers import AutoModelForCausalLM

    def job():
        writer = gguf.GGUFWriter(out, "llama")
        for name, weight in AutoModelForCausalLM.from_pretrained(model).named_parameters():
            writer.add_tensor(name, weight.detach().half().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return job


def tutee(verb, **options):
    """The Python twin, in a program that has imported its libraries."""
    import tutee

    call = getattr(tutee, verb)
    if not Path(options.get("model", ""), "mlp.py").exists():
        from transformers import AutoModel, AutoTokenizer  # noqa: F401
    if "onnx" in options.get("out", ""):
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    if verb == "predict" and "sentence-transformers" in options["model"]:
        import sentence_transformers  # noqa: F401

    def job():
        result = call(**options)
        return _print(result) if verb == "predict" else result.report["seconds"] if verb == "train" else None

    return job


if __name__ == "__main__":
    name, settings, result = sys.argv[1:]
    job = globals()[name](**json.loads(settings))
    if "transformers" in sys.modules:  # it puts off most of its import, on either side
        from transformers import PreTrainedModel  # noqa: F401
    began = time.perf_counter()
    parts = job() or {}
    Path(result).write_text(json.dumps(parts | {"python": time.perf_counter() - began}))
