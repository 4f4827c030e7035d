"""Every verb through the shell and through Python, on a small and a large input, beside a peer or a floor.

Each figure is from a process of its own, with an empty teacher's cache. No default was tuned on these inputs.
"""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import SST2_STUDENT, SST2_TEACHER, parser, print_table, read_jsonl

import tutee

CHAT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-{}-Instruct", 48
TUTEE, PEERS = Path(sys.executable).with_name("tutee"), Path(__file__).with_name("timing_peers.py")


class Inputs:
    def __init__(self, data, folder):
        self.data, self.folder = data, folder

    def _saved(self, frame, name):
        frame.to_csv(path := self.folder / f"{name}-{len(frame)}.csv", index=False)
        return str(path)

    def captions(self, count):
        """With labels that mean nothing, to be scored."""
        texts = [row["source"] for row in read_jsonl(self.data / "multi30k/train.jsonl")[:count]]
        return self._saved(pd.DataFrame({"text": texts, "label": np.resize(["NEGATIVE", "POSITIVE"], count)}), "text")

    def texts(self, count):
        return self._saved(pd.read_csv(self.captions(count))[["text"]], "bare")

    def prompts(self, count):
        rows = read_jsonl(self.data / "instructions/user_oriented_instructions.jsonl")[:count]
        return self._saved(pd.DataFrame({"prompt": [row["prompt"] for row in rows]}), "prompts")

    def photos(self, count):
        (folder := self.folder / f"photos-{count}").mkdir(exist_ok=True)
        for path in sorted(self.data.glob("photos/*/*/*.jpg"))[:count]:
            shutil.copy(path, folder)
        return str(folder)

    def table(self, count):
        numbers = np.random.default_rng(count).normal(size=(count, 20)).round(4)
        frame = pd.DataFrame(numbers).add_prefix("x").assign(label=np.array(list("abc"))[numbers[:, :3].argmax(1)])
        return self._saved(frame, "table")

    def mlp(self):
        from sklearn.linear_model import LogisticRegression

        if not (out := self.folder / "mlp").exists():
            rows = pd.read_csv(self.table(2000))
            teacher = LogisticRegression().fit(rows.drop(columns="label"), rows.label)
            tutee.distill(teacher, data=rows, steps=50, control=False, cache_dir=self.folder, out=out, quiet=True)
        return str(out)


def jobs(inputs, out):
    """By name: the sizes, and for a size the verb, its options, the peer and its settings."""

    def using(verb, model, rows, peer, **more):
        def job(size):
            shared = {"model": model if isinstance(model, str) else model(), "data": rows(size)}
            return verb, shared, peer, shared | more

        return job

    def train(size):
        shared = {"teacher": SST2_TEACHER, "student": SST2_STUDENT, "data": inputs.texts(size), "out": out}
        return "train", shared | {"epochs": 1, "batch_size": 32, "validation_share": 0}, "train", shared

    def write(verb, size):
        model, data = CHAT.format("135M"), inputs.prompts(size)
        own = {"model": model} if verb == "predict" else {"teacher": model, "out": f"{out}.jsonl"}
        peer = {"model": model, "data": data, "new_tokens": NEW_TOKENS}
        return verb, own | {"data": data, "max_new_tokens": NEW_TOKENS}, "write", peer

    def onnx(size):
        shared = {"model": SST2_TEACHER, "data": inputs.texts(size), "out": f"{out}.onnx"}
        return "export", shared, "onnx", shared

    def gguf(size):
        shared = {"model": CHAT.format(size), "out": f"{out}.gguf"}
        return "export", shared, "gguf", shared

    return {
        "read a table": ((1000, 300_000), using("predict", inputs.mlp, inputs.table, "table")),
        "report on a table": ((1000, 300_000), using("evaluate", inputs.mlp, inputs.table, "table", scored=True)),
        "train": ((250, 5000), train),
        "evaluate": ((100, 3000), using("evaluate", SST2_TEACHER, inputs.captions, "classify", scored=True)),
        "predict classes": ((10, 3000), using("predict", SST2_TEACHER, inputs.texts, "classify")),
        "predict tags": ((10, 1000), using("predict", "dslim/bert-base-NER", inputs.texts, "tag")),
        "predict vectors": ((10, 5000), using("predict", SST2_STUDENT, inputs.texts, "embed")),
        "predict images": ((4, 150), using("predict", "microsoft/resnet-50", inputs.photos, "see")),
        "predict answers": ((2, 128), lambda size: write("predict", size)),
        "synthesize": ((2, 128), lambda size: write("synthesize", size)),
        "export ONNX": ((10, 1000), onnx),
        "export GGUF": (("135M", "360M"), gguf),
    }


def seconds(command, work):
    """Of the whole process as `shell`, and what it says of its own parts."""
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    settings = os.environ | {"TUTEE_CACHE_DIR": str(work / "cache"), "HF_HUB_OFFLINE": "1"}
    began = time.perf_counter()
    done = subprocess.run(command, env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    whole = time.perf_counter() - began
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return (json.loads(own.read_text()) if (own := work / "seconds").exists() else {}) | {"shell": whole}


def main():
    arguments = parser(__doc__, "the folders multi30k, instructions and photos")
    arguments.add_argument("--only", nargs="+", default=[""], help="Words in the names of the jobs.")
    given, table = arguments.parse_args(), []
    compileall.compile_dir(Path(tutee.__file__).parent, quiet=1)  # as an installer does
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch, "work")

        def in_python(name, settings):
            return seconds([sys.executable, PEERS, name, json.dumps(settings), work / "seconds"], work)

        def add(name, size, *pairs):
            cells = (pair and f"{pair[0]:.2f} / {pair[1]:.2f} = {pair[0] / pair[1]:.2f}" for pair in pairs)
            table.append([name, size, *(cell or "-" for cell in cells)])
            print(*table[-1], sep=" | ", file=sys.stderr, flush=True)

        def least(command):
            return min(seconds(command, work)["shell"] for _ in range(3))

        if any(word in "start" for word in given.only):
            floors = ("click", "arrow", "start")
            bare = {name: least([sys.executable, PEERS, name, "{}", work / "seconds"]) for name in floors}
            add("start", "--help", (least([TUTEE, "train", "--help"]), bare["click"]), None)
            add("start", "cache list", (least([TUTEE, "cache", "list"]), bare["arrow"]), None)
            add(
                "start",
                "tutee.train",
                None,
                (least([sys.executable, "-c", "import tutee; tutee.train"]), bare["start"]),
            )
        for name, (sizes, job) in jobs(Inputs(given.data, Path(scratch)), str(work / "out")).items():
            for size in sizes if any(word in name for word in given.only) else ():
                verb, options, *peer = job(size)
                flags = [f"--{key.replace('_', '-')}={own}" if key != "model" else own for key, own in options.items()]
                shell, theirs = seconds([TUTEE, verb, *flags], work), in_python(*peer)
                own = in_python("tutee", {"verb": verb} | options)
                add(name, size, (shell["shell"], theirs["shell"]), (own["python"], theirs["python"]))
                for part, shown in (("teacher", "teacher's pass"), ("train", "training")) if verb == "train" else ():
                    add(f"{name}: {shown}", size, None, (own[part], theirs[part]))
    print_table(["Job", "Size", "Shell: Tutee / peer, seconds", "Python"], table)


if __name__ == "__main__":
    main()
