"""Where a kernel test runs: a back end, its device, and seeded inputs on that device."""

import importlib.util
import os
from dataclasses import dataclass, field

import torch

NAMES = ("reference", "cpu", "cuda", "triton")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
on_ptx = []  # the back ends that --ptx applies to


def is_simulated(name):
    """Whether a GPU back end runs on CPU tensors, in the emulator or an interpreter."""
    if name in on_ptx:
        return True
    if name == "cuda":
        return bool(os.environ.get("FASTFORMER_CUDA_EMULATE"))
    return name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def why_unavailable(name):
    if name in ("reference", "cpu"):
        return None
    if name == "triton" and not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if is_simulated(name):
        return None
    if not torch.cuda.is_available():
        switch = "FASTFORMER_CUDA_EMULATE=sm_60" if name == "cuda" else "TRITON_INTERPRET=1"
        return f"no GPU; {switch} runs these kernels on the CPU"
    if name == "triton" and torch.cuda.get_device_capability() < (8, 0):
        return "the Triton kernels need sm_80 or later"
    return None


@dataclass
class Target:
    name: str
    instruction_set: str | None = None
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def simulated(self):
        return is_simulated(self.name)

    @property
    def device(self):
        on_card = self.name in ("cuda", "triton") and not self.simulated
        return torch.device("cuda" if on_card else "cpu")

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def randn(self, *shape, dtype=torch.float32, mean=0.0, std=1.0, grad=True):
        values = torch.randn(shape, generator=self.generator) * std + mean
        return values.to(self.device, dtype).requires_grad_(grad)

    def randint(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def mask(self, *shape, share=0.7):
        return (torch.rand(shape, generator=self.generator) < share).to(self.device)
