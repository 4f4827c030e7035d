"""A report and a study: dicts with the content of their JSON files, which also print and draw themselves."""

import html
import json
from pathlib import Path
from typing import Any, Self

from tutee import __version__
from tutee.report import spending, terminal
from tutee.report.page import render_page
from tutee.report.styles import style_of

FORMAT = 1
HEADER = {"format": FORMAT, "tutee": __version__}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


class Report(dict[str, Any]):
    FILES = ("report.json", "report.html")

    @classmethod
    def with_verdict(cls, figures: dict[str, Any]) -> Self:
        return cls({"verdict": style_of(figures).verdict(figures)} | HEADER | figures)

    def save(self, folder: Path) -> None:
        _write_json(folder / "report.json", self)
        (folder / "report.html").write_text(render_page(self), encoding="utf-8")

    def __str__(self) -> str:
        return terminal.report_text(self)

    def _repr_html_(self) -> str:
        # In a frame, so that the page's style and the notebook's leave each other alone.
        style = "width:100%;height:44rem;border:0"
        return (
            f'<iframe title="Tutee report" sandbox style="{style}" srcdoc="{html.escape(render_page(self))}"></iframe>'
        )


class Export(dict[str, Any]):
    def __str__(self) -> str:
        return terminal.export_text(self)


class Estimate(dict[str, Any]):
    def __str__(self) -> str:
        return spending.estimate_text(self)


class Funnel(dict[str, Any]):
    def __str__(self) -> str:
        return terminal.funnel_text(self)


class Study(dict[str, Any]):
    FILES = ("study.json",)

    def save(self, folder: Path) -> None:
        _write_json(folder / "study.json", self)

    def __str__(self) -> str:
        return terminal.study_text(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"
