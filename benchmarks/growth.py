"""Time and peak memory at 1 and 10 times the data, with tiny models, so that Tutee's own cost shows."""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import print_table

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))


def texts(count, words, each):
    draw = np.random.default_rng(0)
    for start in range(0, count, 10_000):
        yield from map(
            " ".join, np.array(words, object)[draw.integers(len(words), size=(min(10_000, count - start), each))]
        )


def measured(options):
    """Seconds, and the most memory that no file backs, since the system can drop the rest."""
    from jobs import flags

    began, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-m", "tutee", "train", *flags(options)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
    assert not process.returncode
    return f"{time.perf_counter() - began:.0f}", f"{peak / 1e6:,.0f}"


def rows(folder, count):
    from helpers import BAD, FILLERS, GOOD, save_text_model

    with (path := folder / f"rows-{count}.csv").open("w", newline="") as file:
        csv.writer(file).writerows([text] for text in ("text", *texts(count, GOOD + BAD + FILLERS, 24)))
    return path, {
        "teacher": save_text_model(folder / "bert", "bert"),
        "kept_layers": "0",
        "batch_size": 512,
        "epochs": 0.2,
    }


def corpus(folder, megabytes):
    from language_helpers import WORDS, model_and_tokenizer, saved

    with (path := folder / f"corpus-{megabytes}.txt").open("w") as file:
        file.writelines(f"{text}\n" for text in texts(megabytes * 2200, WORDS, 100))
    words = model_and_tokenizer("llama", max_position_embeddings=512)
    words[1].model_max_length = 512
    return path, {
        "teacher": saved(folder / "llama", words),
        "kept_layers": "0",
        "steps": megabytes,
        "batch_size": 8,
        "control": False,
    }


if __name__ == "__main__":
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    arguments.add_argument("--megabytes", type=int, nargs="*", default=[30, 300])
    given, table = arguments.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for number, (make, size) in enumerate(
            [*((rows, n) for n in given.rows), *((corpus, n) for n in given.megabytes)]
        ):
            path, options = make(Path(scratch), size)
            places = {"data": path, "out": f"{scratch}/out-{number}", "cache_dir": f"{scratch}/cache-{number}"}
            table.append([path.name, f"{path.stat().st_size / 1e6:,.0f}", *measured(options | places)])
            print(table[-1], file=sys.stderr)
    print_table(["Data", "MB", "Seconds", "Peak MB"], table)
