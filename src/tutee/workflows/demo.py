"""`tutee demo`: a real distillation of scikit-learn's digits, with no download."""

from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from tutee import progress
from tutee.models.blocks import seeded
from tutee.options import DemoOptions
from tutee.workflows.train import Result, distill

LABELS, TEACHER_STEPS = 120, 300


def demo(**given: Any) -> Result:
    """Train a large network on the digits, and distil it into a small one that has 120 labels."""
    options = DemoOptions.parse(given)
    images, digits = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), digits, test_size=0.5, random_state=0)
    x, x_test, y, y_test = map(torch.from_numpy, parts)
    progress.say(f"Training a teacher on {len(x)} handwritten digits. The student gets {LABELS} of the labels.")
    with seeded(0):
        teacher = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
        student = nn.Sequential(nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
    optimizer = torch.optim.Adam(teacher.parameters())
    for _ in range(TEACHER_STEPS):
        optimizer.zero_grad()
        nn.functional.cross_entropy(teacher(x), y).backward()
        optimizer.step()
    return distill(
        teacher,
        student,
        data=(x[:LABELS], y[:LABELS]),
        unlabelled=x[LABELS:],
        eval_data=(x_test, y_test),
        out=options.out,
        cache_dir=options.cache_dir,
        overwrite=True,
    )
