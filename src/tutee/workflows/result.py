"""What a training run gives back in Python."""

from dataclasses import dataclass, field
from typing import Any

from tutee.report import Report
from tutee.tasks.network import Network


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

    def _repr_html_(self) -> str:
        return self.report._repr_html_()
