"""`tutee export`: write the model as an ONNX or GGUF file, and keep it only if it agrees with the model."""

import json
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tutee import extras, files, progress
from tutee.data.inputs import Inputs
from tutee.errors import TuteeError
from tutee.metrics import class_counts, correct, predictions
from tutee.models import gguf, onnx
from tutee.models.latency import median_ms
from tutee.models.predictor import all_outputs
from tutee.options import CAUSAL, ENCODERS, IMAGE_VECTORS, LANGUAGE_MODELS, TEXT_VECTORS, ExportOptions
from tutee.report import Export
from tutee.tasks.network import Network
from tutee.tasks.text import TextNetwork
from tutee.workflows.encoders.scene import EncoderScene
from tutee.workflows.language.export import write_checked
from tutee.workflows.opening import Named
from tutee.workflows.run_file import PYTHON_OBJECT
from tutee.workflows.trained import its_run, open_scene

CHECKED_ROWS, CALIBRATION_BATCHES, RARE_ROWS = 1000, 8, 5
LEAST_AGREEMENT = {False: 0.999, True: 0.97}
EXACT_WITHIN = 1e-3

Agreement = Callable[[np.ndarray, np.ndarray], tuple[str, float]]


def export(model: Any, out: Any = None, **given: Any) -> Export:
    """Write a causal language model as GGUF, or another model as ONNX. `model` may be a run's `Result`.

    If the file disagrees with the model, nothing is written and this raises.
    """
    options = ExportOptions.parse({"model": model, "out": out, **given})
    named = Named.of(options.model, "model")
    options = options.replace(format=_format(options, named))
    extras.require(str(options.format), str(options.format).upper())
    _refuse_replacing(options)
    with progress.silenced(options.quiet), files.writing(options.out):
        write = _as_gguf(options, named) if options.format == "gguf" else _as_onnx(options, named)
        options.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=options.out.parent) as scratch:
            figures = write(path := Path(scratch, f"model.{options.format}"))
            _refuse_replacing(options)
            path.replace(options.out)
    return Export(file=str(options.out), format=options.format, int8=options.int8, **figures)


def _format(options: ExportOptions, named: Named) -> str:
    wanted = options.format or ("gguf" if named.task == CAUSAL or options.out.suffix == ".gguf" else "onnx")
    if wanted == "onnx" and named.task in LANGUAGE_MODELS:
        other = " Give --format gguf." * (named.task == CAUSAL)
        raise TuteeError(f"{named.name} is a language model, and those are not exported to ONNX.{other}")
    if wanted == "gguf" and named.task not in (CAUSAL, None):
        raise TuteeError(f"GGUF is for causal language models, and {named.name} is none.")
    if wanted == "gguf" and options.out.suffix == ".onnx":
        raise TuteeError(f"{named.name} is a language model, and those are not exported to ONNX. Name a .gguf file.")
    return wanted


def _as_gguf(options: ExportOptions, named: Named) -> Callable[[Path], dict[str, Any]]:
    return lambda path: {"task": CAUSAL, **write_checked(named, its_run(options.model, named)[1], options, path)}


def _as_onnx(options: ExportOptions, named: Named) -> Callable[[Path], dict[str, Any]]:
    task, network, inputs, agreement = _open(options, named)

    def write(path: Path) -> dict[str, Any]:
        _write(network, task, inputs, options.int8, path)
        return {"task": task, **_check(network, inputs, agreement, options, path)}

    return write


def _refuse_replacing(options: ExportOptions) -> None:
    out = options.out
    if (out.exists() or out.is_symlink()) and not (gguf if options.format == "gguf" else onnx).is_ours(out):
        raise TuteeError(f"{out} exists, and Tutee did not write it. Give --out the name of a new file.")
    if out.exists() and not options.overwrite:
        raise TuteeError(f"{out} holds an earlier export. Add --overwrite, or choose another --out.")


def _open(options: ExportOptions, named: Named) -> tuple[str, Network, Inputs, Agreement]:
    recipe = its_run(options.model, named)[1]
    stored = (recipe.get(name) for name in ("eval_data", "data"))
    data = (
        options.data
        if options.data is not None
        else next((own for own in stored if own and PYTHON_OBJECT not in own), None)
    )
    if data is None:
        raise TuteeError("--data is needed: the file is checked on real rows, and the model's run names no file.")
    if options.device not in ("auto", "cpu"):
        raise TuteeError("An export is made and checked on the CPU. Leave --device out.")
    options = options.replace(data=data, device="cpu")
    if named.task in ENCODERS:
        scene = EncoderScene(options, named.task, {"unlabelled": data}, set(), model=named, recipe=recipe)
        inputs = _some(scene.job.inputs, scene.job.keys)
        return named.task, scene.model, inputs, partial(scene.job.agreement, inputs)
    classes = open_scene(options, named, [], "unlabelled")[0]
    network = classes.models[0]
    if not isinstance(network, Network):
        raise TuteeError(f"{network.name} is not a torch model, so Tutee cannot export it.")
    network.classes = classes.classes

    def agreement(first: np.ndarray, second: np.ndarray) -> tuple[str, float]:
        """A rare class could be lost whole within the share that may differ."""
        found, expected = (predictions(own, classes.multi_label) for own in (first, second))
        hits, rows, _ = (own[0] for own in class_counts(expected, found, first.shape[1], np.ones((1, len(found)))))
        if len(lost := np.flatnonzero((rows >= RARE_ROWS) & (hits < rows / 2))):
            return f"same answers for {classes.classes[lost[0]]}", float(hits[lost[0]] / rows[lost[0]])
        return "same answers", float(correct(found, expected).mean())

    return classes.task, network, _some(classes.rows.inputs, classes.rows.keys), agreement


def _some(inputs: Inputs, keys: np.ndarray) -> Inputs:
    return inputs.take(np.argsort(keys, kind="stable")[:CHECKED_ROWS])


def _feed(batch: Any, network: Network) -> onnx.Feed:
    if isinstance(batch, Tensor):
        return {"pixel_values" if network.reads_images else "x": batch}
    return dict(batch) if isinstance(batch, Mapping) else {f"x{number}": part for number, part in enumerate(batch)}


def _write(network: Network, task: str, inputs: Inputs, int8: bool, path: Path) -> None:
    if network.size()[1] > onnx.MAX_BYTES:
        raise TuteeError(f"{network.name} is over 2 GB, which is more than an ONNX file holds.")
    network.plain = True
    encoded = network.eval().encode(inputs)
    batches = [
        getattr(own, "tokens", own)
        for _, own in islice(encoded.batches(np.arange(len(inputs)), 8, False), CALIBRATION_BATCHES)
    ]
    feeds, kind = [_feed(batch, network) for batch in batches], batches[0]
    text = isinstance(network, TextNetwork)
    if isinstance(network, TextNetwork):  # with padding, so that the mask is part of the graph
        feeds[0] = network.example()

    def call(feed: onnx.Feed) -> Tensor:
        values = tuple(feed.values())
        return network.run(feed if isinstance(kind, Mapping) else values[0] if isinstance(kind, Tensor) else values)

    progress.say("Exporting.")
    output = "vectors" if task in (TEXT_VECTORS, IMAGE_VECTORS) else "logits"
    varies = (
        text
        or "input_ids" in feeds[0]
        or (isinstance(kind, Tensor) and kind.ndim == 2 and not kind.is_floating_point())
    )
    onnx.export(network, call, feeds[0], output, ["rows", "tokens"][: 1 + varies], path)
    if int8:
        onnx.quantise(path, feeds)
    facts = {"task": task, "classes": network.classes, "max_length": getattr(network, "max_length", None)}
    facts |= {"prefixes": getattr(network, "prefixes", None), "multi_label": network.multi_label}
    onnx.describe(path, {name: json.dumps(value) for name, value in facts.items() if value})


def _check(
    network: Network, inputs: Inputs, agreement: Agreement, options: ExportOptions, path: Path
) -> dict[str, Any]:
    run, exported = onnx.runner(path), network.with_model(network.model)
    exported.run = lambda tensors: run(_feed(tensors, network))  # type: ignore[method-assign]
    exported.name, network.plain = options.out.name, False
    expected, found = all_outputs(network, inputs), all_outputs(exported, inputs)
    measure, value = agreement(found, expected)
    gap, least = float(np.abs(found - expected).max()), options.min_agreement
    drifts = not options.int8 and least is None and gap > EXACT_WITHIN * (1 + np.abs(expected).max())
    if value < (least := LEAST_AGREEMENT[options.int8] if least is None else least) or drifts:
        remedy = (
            "Leave --int8 out, or lower --min-agreement."
            if options.int8
            else "The model may depend on its input in a way that ONNX cannot hold."
        )
        raise TuteeError(
            f"The exported file disagrees with the model on {len(inputs):,} rows ({measure}: {value:.1%}, where "
            f"{least:.1%} is needed; outputs differ by up to {gap:.2g}), so it was not written. {remedy}"
        )
    row = inputs.typical()
    times = median_ms([own.single_call(row) for own in (network, exported)])
    return {
        "rows": len(inputs),
        "measure": measure,
        "agreement": value,
        "largest_difference": gap,
        "bytes": {"torch": network.size()[1], "onnx": path.stat().st_size},
        "latency_ms": dict(zip(("torch", "onnx"), times, strict=True)),
    }
