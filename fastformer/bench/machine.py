"""The hardware and the versions that a figure belongs to."""

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fastformer as ff
from fastformer.backends import choice

_OPTIONAL_PACKAGES = (
    "transformers",
    "triton",
    "cuda-bindings",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-nvrtc-cu12",
)
_SIMULATORS = ("FASTFORMER_CUDA_EMULATE", "TRITON_INTERPRET")
_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's


def cpu_kernels() -> Any:
    return choice.kernels("cpu")


def describe(device: torch.device) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "threads": torch.get_num_threads(),
        "instruction_set": cpu_kernels().instruction_set,
        "versions": _versions(),
    }
    if device.type == "cuda":
        facts["gpu"] = gpu_name(device)
    if switches := [f"{name}={os.environ[name]}" for name in _SIMULATORS if os.environ.get(name)]:
        facts["simulation"] = ", ".join(switches)
    return facts


def gpu_name(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bf16 matrices itself."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    flags = _cpu_field("flags") or _cpu_field("Features")
    return not _BF16_FLAGS.isdisjoint(flags.split())


def has_amx() -> bool:
    return "amx_bf16" in _cpu_field("flags").split()


def _cpu_field(name: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^{name}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return ""


def _cpu_name() -> str:
    name = _cpu_field("model name") or platform.processor() or platform.machine()
    # Virtual machines often give only a brand, such as "AMD EPYC".
    family, model = _cpu_field("cpu family"), _cpu_field("model")
    return f"{name} (family {family}, model {model})" if family else name


def _versions() -> dict[str, str]:
    versions = {
        "fastformer": ff.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    if torch.version.cuda:
        versions["CUDA"] = torch.version.cuda
    for package in _OPTIONAL_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
