"""Where a student's gain comes from, with a fixed textbook recipe: five teachers on the digits, three seeds each.

python examples/reference_experiment.py
"""

import tempfile

import torch
from digits import LABELS, halves, new_student, trained_teacher, with_wrong_labels

import tutee
from tutee import losses

SEEDS = [1, 2, 3]
RECIPE = {
    "steps": 900,
    "batch_size": 898,
    "optimizer": "adam",
    "learning_rate": 3e-3,
    "schedule": "constant",
    "weight_decay": 0,
    "clip": 0,
    "precision": "fp32",
    "temperature": 4,
    "teacher_weight": 0.7,
    "validation_share": 0,
    "mixtures": 0,
}


def student():
    """The study seeds torch before each call."""
    return new_student(torch.initial_seed())


def table_row(teacher, labels, data, cache_dir):
    """Test accuracy in %: the teacher, no teacher, the teacher on the labelled rows, and on all rows."""
    x, x_test, y, y_test = data
    study = tutee.study(
        teacher,
        student,
        data=(x[:labels], y[:labels]),
        unlabelled=x[labels:] if labels < len(x) else None,
        eval_data=(x_test, y_test),
        seeds=SEEDS,
        cache_dir=cache_dir,
        quiet=True,
        **RECIPE,
    )
    return [100 * score for score in (study["teacher"], *(arm["mean"] for arm in study["arms"].values()))]


def run():
    data = x, _, y, _ = halves()
    good = trained_teacher(x, y)
    cases = {
        "all 898 labels": (good, LABELS),
        "the student's 120": (trained_teacher(x[:LABELS], y[:LABELS]), LABELS),
        "the first 449": (trained_teacher(x[:449], y[:449]), LABELS),
        "all, and the student has all labels too": (good, len(x)),
        "all, 30.7% of them wrong": (trained_teacher(x, with_wrong_labels(y, 0.3)), LABELS),
    }
    with tempfile.TemporaryDirectory() as cache_dir:
        table = {name: table_row(*case, data, cache_dir) for name, case in cases.items()}
    with torch.no_grad():
        return table, losses.gradient_balance(new_student(1)(x), good(x), y)


if __name__ == "__main__":
    table, balance = run()
    print("| Teacher trained on | Teacher | No teacher | Teacher on labelled rows | Teacher on all 898 |")
    print("|---|---|---|---|---|")
    for name, cells in table.items():
        print(f"| {name} | " + " | ".join(f"{cell:.1f}" for cell in cells) + " |")
    print("\nκ from T = 1 to 2, 4, 8 and 16:", ", ".join(f"{exponent:.2f}" for exponent in balance.exponents))
    print(f"At T = 4 the factor T² makes the soft term {balance.overcompensation[2]:.2f} times stronger than at T = 1.")
