"""What torch cannot export and ONNX Runtime cannot run is named."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import blobs, mlp
from onnx import TensorProto, helper, save

import tutee
from tutee import TuteeError
from tutee.models import onnx


def test_a_model_that_torch_cannot_export_leaves_no_file(monkeypatch):
    monkeypatch.setattr(torch.onnx, "export", Mock(side_effect=torch.onnx.OnnxExporterError("It branches.")))
    with pytest.raises(TuteeError, match=r"torch cannot export this model.*It branches"):
        tutee.export(mlp(), "out/model.onnx", data=blobs(9)[0])
    assert not list(Path("out").iterdir())


def test_rows_that_the_file_does_not_take():
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    save(helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)]), "model.onnx")
    with pytest.raises(TuteeError, match="ONNX Runtime cannot run the exported file"):
        onnx.runner(Path("model.onnx"))({"x": torch.zeros(3)})
