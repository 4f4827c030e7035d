"""Default options with good and bad teachers on the digits: the student has 120 labels and 778 rows without."""

import statistics
import sys
import tempfile
from pathlib import Path

import torch
from common import print_table

import tutee

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from digits import LABELS, halves, new_student, trained_teacher, with_wrong_labels

SEEDS, SPLITS = [(0, seed) for seed in (1, 2, 3)], [(split, 1) for split in range(5)]


def random_outputs(x, y):
    generator = torch.Generator().manual_seed(0)
    return lambda rows: 5 * torch.randn(len(rows), 10, generator=generator)


CASES = {
    "all 898 labels": (trained_teacher, SEEDS, 0),
    "30% wrong labels": (lambda x, y: trained_teacher(x, with_wrong_labels(y, 0.3)), SEEDS, 0),
    "60% wrong labels": (lambda x, y: trained_teacher(x, with_wrong_labels(y, 0.6)), SPLITS, 0),
    "random outputs": (random_outputs, SPLITS, 0),
    "the student's 120 labels": (lambda x, y: trained_teacher(x[:LABELS], y[:LABELS]), SPLITS, 0),
    "all 898 labels; 30% of the student's are wrong": (trained_teacher, SEEDS, 0.3),
}


def reports(make_teacher, runs, label_noise, cache_dir):
    teachers = {}
    for split, seed in runs:
        x, x_test, y, y_test = halves(split)
        if split not in teachers:
            teachers[split] = make_teacher(x, y)
        yield tutee.distill(
            teachers[split],
            new_student(seed),
            teacher_output="logits",
            data=(x[:LABELS], with_wrong_labels(y[:LABELS], label_noise)),
            unlabelled=x[LABELS:],
            eval_data=(x_test, y_test),
            seed=seed,
            cache_dir=cache_dir,
            quiet=True,
        ).report


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as cache_dir:
        for name, case in CASES.items():
            own = list(reports(*case, cache_dir))
            means = [
                statistics.mean(r["models"][role]["score"] for r in own) for role in ("teacher", "control", "student")
            ]
            weights = ", ".join(f"{report['teacher_weight']:.2g}" for report in own)
            rows.append(
                [name, "3 seeds" if case[1] is SEEDS else "5 splits", *(f"{100 * m:.1f}" for m in means), weights]
            )
    print_table(["Teacher trained on", "Mean of", "Teacher", "Control", "Student", "Weights chosen"], rows)
