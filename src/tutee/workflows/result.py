"""What a training run gives back in Python."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tutee.errors import TuteeError
from tutee.report import Report
from tutee.tasks.network import Network
from tutee.workflows.output import Output


@dataclass(frozen=True)
class Result:
    student: Any = field(repr=False)
    """The trained torch module, in eval mode."""
    report: Report
    """The content of report.json."""
    tokenizer: Any = field(repr=False)
    """The student's, if it reads text, or its image processor."""
    recipe: dict[str, Any] = field(repr=False)
    """The content of run.yaml."""
    network: Network | None = field(default=None, repr=False)
    scheduler: Any = field(default=None, repr=False)
    """A diffusion student's, which it must be sampled with."""
    stages: dict[int, Any] = field(default_factory=dict, repr=False)
    """Each stage's diffusion student by its steps, where no folder holds them."""

    write: Callable[[Path], None] | None = field(default=None, repr=False)

    def save(self, out: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the folder that `out=` would have."""
        assert self.write
        with Output.claim(Path(out).expanduser(), "train", overwrite) as output:
            assert output
            if output.unfinished_run() and not overwrite:
                raise TuteeError(f"{out} holds an unfinished run. Add overwrite=True, or choose another folder.")
            output.publish(self.write, finished=True)

    def _repr_html_(self) -> str:
        return self.report._repr_html_()
