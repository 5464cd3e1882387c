"""The states of torch in which only its own ops will do."""

import warnings

import torch

# Under the tracer a size is a tensor, so every check of a shape would warn. torch does the same.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"fastformer\.")


def is_exporting() -> bool:
    """True under `torch.jit.trace`, `torch.export` and both ONNX exporters, not `torch.compile`.

    Such a graph may hold standard ops alone, and may meet other shapes than the example's.
    """
    # The flag, because older compilers fold torch.compiler.is_exporting() into True.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()


def has_saved_tensor_hooks() -> bool:
    """One may give back any layout, which some of torch's backward kernels would misread."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def why_torch_alone() -> str | None:
    if is_exporting():
        return "a graph is being exported"
    # As under sdpa_kernel(SDPBackend.MATH), which is how programs get second derivatives.
    fused = torch._C._get_flash_sdp_enabled() or torch._C._get_mem_efficient_sdp_enabled()
    if not fused and torch._C._get_math_sdp_enabled():
        return "torch's fused attention is switched off"
    # torch's counter and those modelled on it know torch's ops alone.
    for index in range(torch._C._len_torch_dispatch_stack()):
        if "flop" in type(torch._C._get_dispatch_stack_at(index)).__name__.lower():
            return "FLOPs are being counted"
    return None
