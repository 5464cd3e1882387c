"""Whether calls are being recorded into a graph that has to run without fastformer."""

import torch


def is_exporting() -> bool:
    """True under `torch.jit.trace`, `torch.export` and both ONNX exporters, not `torch.compile`.

    Such a graph may hold standard ops alone, and may meet other shapes than the example's.
    """
    # The flag, because older compilers fold torch.compiler.is_exporting() into True.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()
