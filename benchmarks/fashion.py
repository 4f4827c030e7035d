"""Fashion-MNIST: a ResNet teaches a small ResNet and a small ViT from few labels, by each method."""

import gzip
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import parser, print_table
from PIL import Image
from transformers import AutoConfig, AutoModelForImageClassification, ViTImageProcessorPil

import tutee

SIDE, LABELS, ROWS, SCORED = 64, 500, 4500, 5000
RESNET = {"model_type": "resnet", "layer_type": "basic"}
TEACHER = RESNET | {"embedding_size": 64, "hidden_sizes": [64, 128, 256], "depths": [2, 2, 2]}
STUDENTS = {
    "ResNet": RESNET | {"embedding_size": 16, "hidden_sizes": [16, 32, 64], "depths": [1, 1, 1]},
    "ViT": {"model_type": "vit", "image_size": 28, "patch_size": 7, "hidden_size": 64, "intermediate_size": 128}
    | {"num_hidden_layers": 3, "num_attention_heads": 4},
}


def read(folder, part):
    pixels, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return [Image.fromarray(values) for values in pixels.reshape(-1, 28, 28)], labels.astype(int)


def new_model(config, seed):
    """With its processor."""
    torch.manual_seed(seed)
    model = AutoModelForImageClassification.from_config(AutoConfig.for_model(**config, num_channels=1, num_labels=10))
    side = config.get("image_size", SIDE)
    return model, ViTImageProcessorPil(size={"height": side, "width": side}, image_mean=[0.5], image_std=[0.5])


def teacher_in(folder, images, labels):
    """One epoch on the last 50,000 training images, which no student sees. It is kept in `folder`."""
    if not (folder / "config.json").exists():
        model, processor = new_model(TEACHER, 0)
        steps = np.arange(len(images) - 50_000 // 64 * 64, len(images)).reshape(-1, 64)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(steps))
        for rows in steps:
            pixels = np.stack([images[row].resize((SIDE, SIDE), Image.Resampling.BILINEAR) for row in rows])
            pixels = torch.from_numpy(pixels[..., None]).permute(0, 3, 1, 2) / 127.5 - 1
            with torch.autocast("cpu", torch.bfloat16):
                loss = model.train()(pixels, labels=torch.from_numpy(labels[rows])).loss
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    return str(folder)


def arguments_of(description):
    arguments = parser(description, "Fashion-MNIST's four .gz files")
    arguments.add_argument("--teacher", type=Path, default=Path(tempfile.gettempdir(), "fashion-teacher"))
    return arguments


def main():
    arguments = arguments_of(__doc__)
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--methods", nargs="+", default=["soft", "fitnet", "attention"])
    given = arguments.parse_args()
    (images, labels), test = read(given.data, "train"), read(given.data, "t10k")
    teacher, table = teacher_in(given.teacher, images, labels), []
    shared = {"data": (images[:LABELS], labels[:LABELS]), "unlabelled": images[LABELS:ROWS], "quiet": True}
    shared |= {"eval_data": (test[0][:SCORED], test[1][:SCORED]), "epochs": 7, "teacher_weight": 0.9}
    for name, config in STUDENTS.items():
        scores, seconds = {}, {}
        for seed in range(given.seeds):
            for features in (None if own == "soft" else own for own in given.methods):
                options = shared | {"features": features, "control": not features, "seed": seed}
                report = tutee.distill(teacher, new_model(config, seed), **options).report
                for role, arm in (("control", "control"), ("student", features or "soft targets")):
                    if report["models"][role]:
                        scores.setdefault(arm, []).append(100 * report["models"][role]["score"])
                        seconds.setdefault(arm, []).append(report["training"][role]["seconds"])
                print(name, scores, seconds, flush=True)
        for arm, own in scores.items():
            table.append(
                [name, arm, f"{np.mean(own):.1f}", " ".join(f"{s:.1f}" for s in own), f"{np.mean(seconds[arm]):.0f}"]
            )
    print(f"The teacher scores {report['models']['teacher']['score']:.1%}.")
    print_table(["student", "method", "accuracy", "seeds", "seconds"], table)


if __name__ == "__main__":
    main()
