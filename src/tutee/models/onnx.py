"""A torch function as an ONNX file, that file in 8-bit integers, and running it in ONNX Runtime."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tutee.errors import TuteeError, cause

PRODUCER = "tutee"
MAX_BYTES = 2_000_000_000
"""One ONNX file holds no more."""

Feed = Mapping[str, Tensor]


@contextmanager
def _hushed() -> Iterator[None]:
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(earlier)


class _Function(nn.Module):
    def __init__(self, owner: nn.Module, call: Callable[[Feed], Tensor], names: Sequence[str]) -> None:
        super().__init__()
        self.owner, self.call, self.names = owner, call, names

    def forward(self, tensors: list[Tensor]) -> Tensor:
        return self.call(dict(zip(self.names, tensors, strict=True)))


def export(
    owner: nn.Module, call: Callable[[Feed], Tensor], feed: Feed, output: str, free_axes: Sequence[str], path: Path
) -> None:
    """`owner` holds the weights of `call`. The first axes of every input may vary, and are called `free_axes`."""
    # An axis of length 1 in the example would be fixed at that.
    example = [torch.cat([tensor] * 3)[:3].contiguous() for tensor in feed.values()]
    shapes = [dict(enumerate(free_axes))] * len(example)
    try:
        with _hushed(), torch.no_grad():
            program: Any = torch.onnx.export(
                _Function(owner, call, list(feed)).eval(),
                (example,),
                input_names=list(feed),
                output_names=[output],
                dynamic_shapes=(shapes,),
                verbose=False,
            )
    except Exception as error:  # torch and onnxscript each raise their own kinds
        raise TuteeError(f"torch cannot export this model ({cause(error.__cause__ or error)}).") from error
    graph = program.model.graph
    for part in (graph, *graph.all_nodes(), *graph.inputs, *graph.outputs, *graph.initializers.values()):
        part.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(path, external_data=False)


def quantise(path: Path, feeds: Sequence[Feed]) -> None:
    """Matrix products get their ranges as they run. Convolutions are fast only with ranges measured on `feeds`."""
    import onnx
    from onnxruntime import quantization

    model = onnx.load(path)
    del model.graph.value_info[:]  # the quantiser transposes weights, and would find their old shapes here
    counts = [sum(node.op_type == kind for node in model.graph.node) for kind in ("Conv", "MatMul")]
    onnx.save(model, path)

    class Feeds(quantization.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> Any:
            feed = next(self.remaining, None)
            return feed and {name: tensor.contiguous().numpy() for name, tensor in feed.items()}

    with _hushed():
        if counts[0] > counts[1]:
            kinds = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QInt8}
            quantization.quantize_static(path, path, Feeds(), per_channel=True, reduce_range=True, **kinds)
        else:  # weights of 7 bits, since processors without VNNI overflow on 8
            quantization.quantize_dynamic(path, path, ["MatMul", "Gather"], per_channel=True, reduce_range=True)


def describe(path: Path, facts: Mapping[str, str]) -> None:
    import onnx

    model = onnx.load(path)
    model.producer_name = PRODUCER
    onnx.helper.set_model_props(model, dict(facts))
    onnx.save(model, path)


def is_ours(path: Path) -> bool:
    import onnx

    try:
        return onnx.load(path, "protobuf", load_external_data=False).producer_name == PRODUCER
    except Exception:  # protobuf's own kinds, and the file system's
        return False


def runner(path: Path) -> Callable[[Feed], Tensor]:
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
    # Its threads would go on spinning after a call, and slow whatever is timed next.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    names = [own.name for own in session.get_inputs()]

    def run(feed: Feed) -> Tensor:
        try:
            return torch.from_numpy(session.run(None, {name: feed[name].contiguous().numpy() for name in names})[0])
        except Exception as error:  # its kinds have no base of their own
            raise TuteeError(f"ONNX Runtime cannot run the exported file ({cause(error)}).") from None

    return run
