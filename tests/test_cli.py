import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import sentences

from tutee.cli import main
from tutee.errors import flag
from tutee.options import TrainOptions


@pytest.fixture
def shell(capsys):
    def run(command):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        return (stop.value.code, *capsys.readouterr())

    return run


def test_help_imports_nothing_heavy():
    code = "import sys, tutee.cli; print(sorted({'torch', 'numpy', 'pandas', 'transformers'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_verbs_in_turn(shell, text_teacher, text_student):
    sentences(200).to_csv("rows.csv", index=False)
    Path("my.yaml").write_text(f"teacher: {text_teacher}\nlearning-rate: 2e-3\nepochs: 99\ncontrol: no\nmixtures: 0\n")
    status, out, err = shell(f"train my.yaml --student {text_student} --data rows.csv --steps 60 --out student")
    report = json.loads(Path("student/report.json").read_text())
    assert (status, report["training"]["student"]["steps"], report["models"]["control"]) == (0, 60, None)
    assert report["verdict"][0] in out
    assert "200 new rows" in err

    status, out, _ = shell("predict student --data rows.csv")
    assert [set(json.loads(line)) for line in out.splitlines()] == [{"label", "confidence"}] * 200

    shell(f"evaluate student --data rows.csv --teacher {text_teacher} --out checked")
    assert json.loads(Path("checked/report.json").read_text())["teacher_rows_computed"] == 0

    assert "200 rows" in shell("cache list")[1]
    assert "Removed 200 rows" in shell("cache clear")[1]
    assert "0 teachers" in shell("cache list")[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --teacher t --data d.csv --out o --teacher-wieght 1", "--teacher-weight"),
        ("train --teacher t --data d.csv", "--out is needed"),
        ("train --teacher t --data d.csv --out o --epochs many", "--epochs cannot be 'many'"),
        ("train --teacher t --data d.csv --out o", "d.csv does not exist"),
        ("train --teacher nowhere:make --data d.csv --out o", "cannot be imported"),
        ("train twice.yaml", "gives seed twice"),
        ("train broken.yaml", "not valid YAML"),
        ("cache clear --teacher nobody", "no teacher nobody"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(shell, command, message):
    Path("twice.yaml").write_text("seed: 1\nseed: 2\n")
    Path("broken.yaml").write_text("teacher: [a\n")
    status, out, err = shell(command)
    assert (status, out) == (2, "")
    assert message in err


def test_the_demo_really_distils(shell):
    assert shell("demo")[0] == 0
    models = json.loads(Path("tutee-demo/report.json").read_text())["models"]
    assert models["student"]["score"] > models["control"]["score"] + 0.04


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("tutee tr", "train"),
        ("tutee train --teacher-w", "--teacher-weight"),
        ("tutee train --loss re", "reverse-kl"),
        ("tutee train --track ten", "tensorboard"),
        ("tutee export --format g", "gguf"),
    ],
)
def test_bash_completes_verbs_options_and_values(line, offered):
    last = len(line.split()) - 1
    script = f'eval "$(tutee --completion bash)"; COMP_WORDS=({line}); COMP_CWORD={last}; _tutee_completion tutee'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-c", f'{script}; echo "${{COMPREPLY[@]}}"']
    assert subprocess.check_output(command, text=True, env=os.environ | {"PATH": path}).split() == [offered]


def test_the_help_begins_with_the_main_options_and_groups_the_rest(shell):
    text = shell("train --help")[1]
    marks = ["Main options:", "--teacher TEACHER", "Other options:", "Language models:", "--on-policy POLICY", "APIs:"]
    assert sorted(marks, key=text.index) == marks
    assert all(flag(name) in text for name in TrainOptions.model_fields)
