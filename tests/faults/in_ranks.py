"""Run under torchrun: trains each job of a file, and notes what each process saw."""

import json
import os
import sys
from pathlib import Path

import tutee

tutee.train  # noqa: B018
from tutee import tallies  # noqa: E402
from tutee.models import latency  # noqa: E402

latency.MAX_ROUNDS, tallies.RESAMPLES = 1, 10
for name, options in json.loads(Path(sys.argv[1]).read_text()).items():
    print(name, flush=True)
    result = tutee.train(**options)
    Path(f"{options['out']}.rank{os.environ['RANK']}").write_text(str(result.report["teacher_rows_computed"]))
