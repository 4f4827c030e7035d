"""Requests a second against a loopback server with 200 ms of latency, and the time that filtering takes."""

import asyncio
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from common import parser, print_table, read_jsonl

from tutee import synthesize

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from api_server import Server

LATENCY, AT_ONCE, ROWS = 0.2, 64, 6400


def serve(pipe):
    pipe.send(Server(lambda body: "An answer.", LATENCY).root)
    pipe.recv()


def timed(call, *arguments, **given):
    began = time.perf_counter()
    return call(*arguments, **given), time.perf_counter() - began


async def plain_sdk(url, prompts):
    from openai import AsyncOpenAI

    client, room = AsyncOpenAI(base_url=url, api_key="none"), asyncio.Semaphore(AT_ONCE)

    async def ask(prompt):
        async with room:
            return await client.chat.completions.create(model="m", messages=[{"role": "user", "content": prompt}])

    return await asyncio.gather(*map(ask, prompts))


def requests(folder):
    import anthropic  # noqa: F401 - so that no arm pays for an import
    import openai  # noqa: F401

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=serve, args=[theirs], daemon=True).start()
    root, prompts = ours.recv(), [f"Prompt {number}" for number in range(ROWS)]
    given = {"data": prompts, "concurrency": AT_ONCE, "cache_dir": folder, "quiet": True}
    seconds = {
        "Tutee, openai": timed(synthesize, "openai:m", base_url=f"{root}/v1", out=folder / "a.jsonl", **given)[1],
        "Tutee, anthropic": timed(synthesize, "anthropic:m", base_url=root, out=folder / "b.jsonl", **given)[1],
        "AsyncOpenAI, storing nothing": timed(asyncio.run, plain_sdk(f"{root}/v1", prompts))[1],
    }
    rows = [[name, f"{ROWS / own:.0f}", f"{ROWS / own / (AT_ONCE / LATENCY):.0%}"] for name, own in seconds.items()]
    print_table(["", "Requests a second", "Of the ideal"], rows)


def filtering(folder, dolly):
    """Rows of real sentences, joined at random. A tenth are near duplicates of others."""
    draw, table = random.Random(0), []
    sentences = [part for row in dolly[500:] for part in row["completion"].split(". ") if 8 < len(part.split()) < 40]
    for count in (10_000, 100_000):
        rows = [(draw.choice(sentences), ". ".join(draw.sample(sentences, 5))) for _ in range(count * 9 // 10)]
        rows += [(prompt, f"{text} Yes.") for prompt, text in rows[: count // 10]]
        path = folder / f"{count}.jsonl"
        pd.DataFrame(rows, columns=["prompt", "completion"]).to_json(path, orient="records", lines=True)
        funnel, seconds = timed(synthesize, data=path, eval_data=dolly[:500], out=folder / f"kept-{count}.jsonl")
        table.append([f"{count:,}", f"{seconds:.1f}", funnel["rejected"]])
    print_table(["Rows", "Seconds", "Rejected"], table)


if __name__ == "__main__":
    given = parser(__doc__, "dolly.jsonl").parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        requests(Path(scratch))
        filtering(Path(scratch), read_jsonl(given.data / "dolly.jsonl"))
