"""The package as a user gets it: a built wheel, with no extras, in a new environment outside the checkout."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from language_helpers import model_and_tokenizer, saved

from tutee.extras import EXTRAS

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
MODULES = {"pillow": "PIL", "pyyaml": "yaml", "scikit-learn": "sklearn"}
NOT_IN_AN_IMPORT = {"anthropic", "onnxscript", "openai", "tensorboard", "wandb"}
"""The SDKs are loaded by name, torch's exporter imports onnxscript, and Accelerate the trackers."""


def run(*command, status=0):
    own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, env=own, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def command(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)
    return folder / "bin/tutee"


def test_what_is_imported_is_what_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [own for name, own in project["optional-dependencies"].items() if name not in ("dev", "benchmarks")]
    names = {re.match(r"[\w-]+", line)[0] for lines in (project["dependencies"], *extras) for line in lines}
    imported = set()
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    foreign = {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"tutee"}
    assert foreign | NOT_IN_AN_IMPORT == {MODULES.get(name, name.replace("-", "_")) for name in names}


@pytest.mark.install
def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    files = [path for path in SOURCE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == {path.relative_to(SOURCE).as_posix() for path in files}


@pytest.mark.install
def test_the_demo_runs(command):
    assert "The student keeps" in run(command, "demo").stdout
    assert Path("tutee-demo/report.html").is_file()


@pytest.mark.install
def test_a_missing_extra_is_named_in_one_line(command, tmp_path):
    model = saved(tmp_path / "model", model_and_tokenizer("llama"))
    done = run(command, "export", model, "--out=model.gguf", status=2)
    assert re.fullmatch(r"GGUF needs Tutee's `gguf` extra: pip install .+\n", done.stderr)


def test_the_message_for_each_extra_names_its_packages():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["optional-dependencies"]
    names = {extra: {re.match(r"[\w-]+", line)[0] for line in lines} - {"httpx2"} for extra, lines in declared.items()}
    assert {extra: set(packages) for extra, packages in EXTRAS.items()} == {
        extra: packages for extra, packages in names.items() if extra not in ("dev", "benchmarks")
    }
