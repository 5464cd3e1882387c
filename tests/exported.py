"""A model as each exporter records it, to be run on inputs of another shape."""

import io

import pytest
import torch


def exported(model, inputs, axes, how):
    """A function of tensors. `axes` names, for each input, the axes that may change.

    `how` is "trace", "torch.export", "onnx by tracing" or "onnx by dynamo".
    """
    if how == "trace":
        traced = torch.jit.trace(model, inputs)
        assert_standard(str(traced.inlined_graph))
        torch.jit.save(traced, file := io.BytesIO())
        return torch.jit.load(io.BytesIO(file.getvalue()))
    shapes = tuple(dict.fromkeys(varying, torch.export.Dim.DYNAMIC) for varying in axes)
    if how == "torch.export":
        program = torch.export.export(model, inputs, dynamic_shapes=shapes)
        assert_standard(program.graph_module.code)
        return program.module()

    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    names = [f"input{i}" for i in range(len(inputs))]
    if how == "onnx by dynamo":
        options = {"dynamo": True, "dynamic_shapes": shapes, "optimize": False, "verbose": False}
        program = torch.onnx.export(model, inputs, input_names=names, **options)
        data = program.model_proto.SerializeToString()
    else:
        options = {"dynamo": False, "dynamic_axes": dict(zip(names, map(list, axes), strict=True))}
        torch.onnx.export(model, inputs, file := io.BytesIO(), input_names=names, **options)
        data = file.getvalue()
    session = runtime.InferenceSession(data)

    def run(*tensors):
        feed = dict(zip(names, (tensor.numpy() for tensor in tensors), strict=True))
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def assert_standard(graph):
    assert not [name for name in ("fastformer::", "ops.fastformer", "PythonOp") if name in graph]
