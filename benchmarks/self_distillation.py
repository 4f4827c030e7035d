"""Fashion-MNIST: Mean Teacher, DINO, BYOL and early exits, each against its control."""

from itertools import pairwise

import numpy as np
import torch
from common import parser, print_table
from fashion import STUDENTS, new_model, read
from torch import nn

import tutee

LABELS, ROWS = 500, 50_000


def convnet(seed, classes=None):
    torch.manual_seed(seed)
    layers, widths = [], [1, 16, 32, 64, 64, 128, 128]
    for number, (inputs, outputs) in enumerate(pairwise(widths)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2 - number % 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *([nn.Linear(128, classes)] if classes else [])
    )


def tensor(images):
    return torch.from_numpy(np.stack(images))[:, None] / 255


def job(name, seed, train, test):
    rows = np.random.default_rng(seed).permutation(ROWS)
    images, labels = [train[0][row] for row in rows], train[1][rows]
    method, _, family = name.partition("+")
    if family == "vit":
        recipe = {"method": method, "steps": 800, "learning_rate": 1e-3, "flip": True}
        return {
            "teacher": "ema",
            "student": new_model(STUDENTS["ViT"], seed),
            "data": images,
            "eval_data": test,
        } | recipe
    x, scored = tensor(images), {"eval_data": (tensor(test[0]), test[1])}
    if method == "exits":
        recipe = {"student_layers": 3, "epochs": 5, "batch_size": 64}
        return (
            {"teacher": "self", "student": convnet(seed, 10), "data": (x[:10_000], labels[:10_000])} | recipe | scored
        )
    if method == "mean-teacher":
        data = {"data": (x[:LABELS], labels[:LABELS]), "unlabelled": x[LABELS:]}
        return {"teacher": "ema", "student": convnet(seed, 10), "steps": 4000, "flip": True} | data | scored
    return {
        "teacher": "ema",
        "student": convnet(seed),
        "data": x,
        "method": method,
        "steps": 800,
        "flip": True,
    } | scored


if __name__ == "__main__":
    arguments = parser(__doc__, "Fashion-MNIST's four .gz files")
    arguments.add_argument("jobs", nargs="+", choices=("mean-teacher", "dino", "byol", "dino+vit", "byol+vit", "exits"))
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given, table = arguments.parse_args(), []
    train, test = read(given.data, "train"), read(given.data, "t10k")
    for name in given.jobs:
        scores = []
        for seed in given.seeds:
            report = tutee.distill(**job(name, seed, train, test), seed=seed, quiet=True).report
            print(name, report, report["seconds"], sep="\n", flush=True)
            scores.append([100 * report["models"][role]["score"] for role in ("student", "control")])
        cells = (
            f"{np.mean(own):.1f} ({', '.join(f'{value:.1f}' for value in own)})" for own in zip(*scores, strict=True)
        )
        table.append([name, *cells])
    print_table(["", "Student", "Control"], table)
