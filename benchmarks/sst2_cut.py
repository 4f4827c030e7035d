"""Students cut from DistilBERT to a speed budget, on SST-2's phrases without labels; the first also in int8 ONNX."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from common import SST2_TEACHER, parser, print_table, read_csv, shape_of, speed_ratios
from transformers import AutoModelForSequenceClassification

import tutee


@torch.no_grad()
def exported(result, test):
    """Accuracy in ONNX Runtime, and the speed of the student and of that file beside the teacher's in torch."""
    with tempfile.TemporaryDirectory() as folder:
        print(tutee.export(result, Path(folder, "model.onnx"), int8=True, data=test.text), flush=True)
        settings = onnxruntime.SessionOptions()
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), settings)

    def run(batch):
        return session.run(None, {own.name: batch[own.name].numpy() for own in session.get_inputs()})[0]

    batches = [result.tokenizer(text, return_tensors="pt") for text in test.text]
    accuracy = np.mean([run(batch).argmax() for batch in batches] == (test.label == "positive"))
    models = AutoModelForSequenceClassification.from_pretrained(SST2_TEACHER), result.student
    _, plain, fast = speed_ratios([*(lambda batch, m=model: m(**batch) for model in models), run], batches[:60])
    return f"{plain:.2f}", f"{accuracy:.1%}", f"{fast:.1f}"


def main():
    arguments = parser(__doc__, "SST-2's train_phrases.csv and validation.csv")
    arguments.add_argument("--speedups", type=float, nargs="+", default=[2, 4])
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--steps", type=int, default=800)
    arguments.add_argument("--mixtures", type=int, default=20_000)
    given = arguments.parse_args()
    test, table = read_csv(given.data / "validation.csv"), []
    shared = {"data": read_csv(given.data / "train_phrases.csv").text, "eval_data": test}
    for speedup in given.speedups:
        size, scores = {"speedup": speedup}, []
        for seed in range(given.seeds):
            result = tutee.distill(
                SST2_TEACHER, steps=given.steps, mixtures=given.mixtures, seed=seed, **size, **shared
            )
            print(result.report, result.report["seconds"], flush=True)
            size = {name: result.recipe[name] for name in ("kept_layers", "student_width", "student_units")}
            scores.append(result.report["models"]["student"]["score"])
            if not seed:
                first = exported(result, test)
        kept = np.mean(scores) / result.report["models"]["teacher"]["score"]
        table.append([speedup, shape_of(result), " ".join(f"{s:.1%}" for s in scores), f"{kept:.1%}", *first])
        print(table[-1], flush=True)
    print_table(["asked", "student", "accuracy", "of the teacher's", "speed", "int8 accuracy", "int8 speed"], table)


if __name__ == "__main__":
    main()
