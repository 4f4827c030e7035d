"""`tutee train` with default options on SST-2's phrases without their labels, three seeds on one cache."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import SST2_STUDENT, SST2_TEACHER, parser, print_table, read_csv


def timed(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tutee", *map(str, arguments)], check=True, stdout=sys.stderr)
    return time.perf_counter() - began


if __name__ == "__main__":
    data = parser(__doc__, "train_phrases.csv and validation.csv").parse_args().data
    scores, rows = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        read_csv(data / "train_phrases.csv")[["text"]].to_csv(folder / "phrases.csv", index=False)
        for seed in range(3):
            seconds = timed(
                *("train", "--teacher", SST2_TEACHER, "--student", SST2_STUDENT, "--seed", seed),
                *("--data", folder / "phrases.csv", "--eval-data", data / "validation.csv"),
                *("--out", folder / str(seed), "--cache-dir", folder / "cache"),
            )
            report = json.loads((folder / str(seed) / "report.json").read_text())
            scores.append(report["models"]["student"]["score"])
            rows.append([seed, f"{scores[-1]:.1%}", f"{seconds / 60:.1f}", f"{report['teacher_rows_computed']:,}"])
    print_table(["Seed", "Accuracy", "Minutes", "Teacher rows computed"], rows)
    print(f"\nMean {statistics.mean(scores):.2%}; teacher {report['models']['teacher']['score']:.1%}.")
    print(f"`tutee --help` takes {statistics.median(timed('--help') for _ in range(5)):.2f} s.")
