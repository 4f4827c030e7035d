"""Runs that are killed at chosen moments. They are forked from one process, so that none waits for imports."""

import os
import signal
import sys
import time
import traceback
from pathlib import Path

from jobs import largest_difference

import tutee

RECIPE = {"steps": 30, "batch_size": 8, "checkpoint_seconds": 0.02, "device": "cpu", "quiet": True}
PHASES = ("teacher's pass", "training", "checkpoint", "final save")


def prepare():
    """With small blocks that are stored at once, a kill in the teacher's pass finds it half done."""
    import diffusers
    import sentence_transformers  # noqa: F401
    import torch
    import transformers

    from tutee import tallies
    from tutee.models import generation, latency
    from tutee.teachers import cache, ensemble, targets

    for name in ("BertModel", "LlamaModel", "T5Model", "ViTModel", "AutoModel", "AutoTokenizer", "AutoImageProcessor"):
        getattr(transformers, name)
    tutee.train, diffusers.DDPMPipeline, diffusers.UNet2DModel  # noqa: B018
    torch.set_num_threads(1)
    latency.MAX_ROUNDS, tallies.RESAMPLES, generation.CPU_BATCH = 1, 10, (8, 1 << 15)
    ensemble.BLOCK_ROWS, ensemble.SAVE_SECONDS, cache.SAVE_SECONDS, targets.BLOCK_TOKENS["cpu"] = 16, 0, 0, 200


def run(options, kill=None):
    """Whether the run was killed. `kill` is (a phase, which of its writes, and the seconds from that to the kill).

    A run that is not killed returns how often each phase writes.
    """
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        sys.addaudithook(_announcer(writing, options))
        try:
            tutee.train(**RECIPE | options)
        except BaseException as error:
            if "holds a finished run" not in str(error):
                traceback.print_exc()
                os._exit(1)
        os._exit(0)
    os.close(writing)
    counts = dict.fromkeys(PHASES, 0)
    while news := os.read(reading, 1):
        counts[phase := PHASES[news[0]]] += 1
        if kill and (phase, counts[phase]) == kill[:2]:
            time.sleep(kill[2])
            os.kill(child, signal.SIGKILL)
            break
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(reading)
    assert code in (0, -signal.SIGKILL), options
    return bool(code) if kill else counts


def _announcer(pipe, options):
    trained = []

    def announce(event, arguments):
        path = str(arguments[1 if event == "os.rename" else 0]) if event in ("open", "os.rename") else ""
        if event == "os.rename" and path.endswith((".arrow", ".pt")):
            trained.extend([True] * path.endswith(".pt"))
            os.write(pipe, bytes([path.endswith(".pt")]))
        elif path.endswith(".partial") and "/work/" in path:
            os.write(pipe, bytes([2]))
        elif trained and event == "os.rename" and path.startswith(options["out"]) and "/work/" not in path:
            os.write(pipe, bytes([3]))

    return announce


def survives(options, folder, draw, phases):
    """Kill a run once in each of the phases, finish it, and compare. Returns the phases in which a kill fell."""

    def placed(name):
        return options | {"out": str(Path(folder, name)), "cache_dir": str(Path(folder, f"{name}-cache"))}

    counts, killed = run(placed("whole")), []
    for number, phase in enumerate(phases):
        if counts[phase]:
            kill = (
                phase,
                draw.randint(1, max(1, counts[phase] * 3 // 4)),
                draw.random() * (0.02 if phase == "training" else 0.001),
            )
            killed += [phase] * run(placed(f"killed-{number}"), kill)
            run(placed(f"killed-{number}"))
            whole, again = (Path(folder, name) for name in ("whole", f"killed-{number}"))
            assert largest_difference(whole, again) == 0, (options, kill)
            assert {own.name for own in whole.iterdir()} == {own.name for own in again.iterdir()}, (options, kill)
    return killed


if __name__ == "__main__":
    import json
    import random

    prepare()
    draw, jobs = random.Random(int(sys.argv[2])), json.loads(Path(sys.argv[1]).read_text())
    found = {
        name: survives(options, Path(sys.argv[1]).with_suffix("") / name, draw, draw.sample(PHASES, int(sys.argv[3])))
        for name, options in jobs.items()
    }
    print(json.dumps(found))
