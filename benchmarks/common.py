"""What the benchmarks share."""

import argparse
import json
import statistics
import time
from pathlib import Path

import pandas as pd

SST2_TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SST2_STUDENT = "sentence-transformers/all-MiniLM-L6-v2"


def parser(description, files):
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--data", type=Path, required=True, help=f"The folder with {files}.")
    return arguments


def read_csv(path):
    return pd.read_csv(path, keep_default_na=False)


def read_jsonl(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def speed_ratios(calls, rows):
    """How many times faster than the first each call is, on one row at a time. They take turns."""
    times = [[] for _ in calls]
    for row in rows:
        for call, own in zip(calls, times, strict=True):
            call(row)
            began = time.perf_counter()
            call(row)
            own.append(time.perf_counter() - began)
    return [statistics.median(times[0]) / statistics.median(own) for own in times]


def shape_of(result):
    return result.report["models"]["student"]["name"].partition("cut to ")[2]
