"""SIGKILL at random moments of every task's phases. The same command must then end at the weights of a whole run."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from common import print_table

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))

if __name__ == "__main__":
    from jobs import write_jobs

    with tempfile.TemporaryDirectory() as folder:
        (jobs := Path(folder, "runs.json")).write_text(json.dumps(write_jobs(folder, rows=2)))
        command, path = [sys.executable, TESTS / "faults/killing.py", jobs, "1", "4"], os.pathsep.join(sys.path)
        found = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))
    print_table(["Phase", "Kills"], Counter(phase for phases in found.values() for phase in phases).items())
    print(
        f"{sum(map(len, found.values()))} kills in {len(found)} tasks. Every run ended at the same weights, bit for "
        f"bit."
    )
