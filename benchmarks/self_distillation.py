"""Fashion-MNIST: Mean Teacher, DINO, BYOL and early exits, each against its control."""

import json

import numpy as np
import torch
from common import parser, print_table
from fashion import read
from torch import nn

import tutee

LABELS, ROWS = 500, 50_000


def network(seed, widths, classes=None):
    """A pooling layer follows each change of width."""
    torch.manual_seed(seed)
    layers = []
    for inputs, outputs in zip([1, *widths], widths, strict=False):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] * (inputs != outputs)
    head = [nn.Flatten(), nn.Linear(widths[-1] * 9, classes)] if classes else [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *head)


if __name__ == "__main__":
    arguments = parser(__doc__, "Fashion-MNIST's four .gz files")
    arguments.add_argument("methods", nargs="+", choices=("mean-teacher", "dino", "byol", "exits"))
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments.add_argument(
        "--development", action="store_true", help="Score the last training images, not the test file."
    )
    arguments.add_argument("--options", type=json.loads, default={})
    given = arguments.parse_args()
    (x, y), test = (
        (torch.from_numpy(np.stack(images))[:, None] / 255, labels)
        for images, labels in (read(given.data, part) for part in ("train", "t10k"))
    )
    test, table = (x[ROWS:][:5000], y[ROWS:][:5000]) if given.development else test, []
    for method in given.methods:
        scores = []
        for seed in given.seeds:
            rows = np.random.default_rng(seed).permutation(ROWS)
            if method == "exits":
                job = {"teacher": "self", "student": network(seed, [16, 32, 32, 32, 64, 64], 10), "student_layers": 3}
                job |= {"data": (x[rows[:10_000]], y[rows[:10_000]]), "epochs": 5, "batch_size": 64}
            elif method == "mean-teacher":
                job = {"teacher": "ema", "student": network(seed, [16, 32, 64], 10), "steps": 1500, "flip": True}
                job |= {"data": (x[rows[:LABELS]], y[rows[:LABELS]]), "unlabelled": x[rows[LABELS:]]}
            else:
                job = {"teacher": "ema", "student": network(seed, [16, 32, 64]), "steps": 800, "flip": True}
                job |= {"data": x[rows], "method": method}
            report = tutee.distill(**job | given.options, eval_data=test, seed=seed, quiet=True).report
            print(report, report["seconds"], sep="\n", flush=True)
            scores.append([100 * report["models"][role]["score"] for role in ("student", "control")])
        cells = (
            f"{np.mean(own):.1f} ({', '.join(f'{value:.1f}' for value in own)})" for own in zip(*scores, strict=True)
        )
        table.append([method, *cells])
    print_table(["Method", "Student", "Control"], table)
