"""What is asked of a stored model, both when it is written and when it is loaded."""

from collections.abc import Mapping

import torch

import fastformer as ff
from tests.nn.twins import assert_near

TEXTS = ["the cat sat", "dogs ran in paris"]


def tensors(output, prefix="output"):
    """{name: tensor} for whatever a model returns."""
    if isinstance(output, torch.Tensor):
        return {prefix: output}
    if not isinstance(output, Mapping | tuple | list):
        return {}
    parts = output.items() if isinstance(output, Mapping) else enumerate(output)
    return {k: v for name, part in parts for k, v in tensors(part, f"{prefix}.{name}").items()}


def results(model, inputs):
    """Outputs in both modes, and all gradients as one vector. The model must have no dropout."""
    with torch.no_grad():
        found = tensors(model.eval()(**inputs), "eval")
    with ff.trace() as calls:
        outputs = tensors(model.train()(**inputs), "train")
    assert calls, "the model ran no op of fastformer"
    # Uneven weights, since the plain sum of a norm's output has next to no gradient.
    loss = sum(t.flatten() @ torch.arange(t.numel()).cos() for t in outputs.values())
    parameters = [parameter for _, parameter in sorted(model.named_parameters())]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    found |= {name: output.detach() for name, output in outputs.items()}
    return found | {"gradients": torch.cat([gradient.flatten() for gradient in gradients])}


def embeddings(embedder):
    return {
        "sentences": embedder.sentences(TEXTS),
        **tensors(embedder.words(TEXTS, layers=[0, 1], combine="concat"), "words"),
    }


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_near(actual[name], expected[name])
