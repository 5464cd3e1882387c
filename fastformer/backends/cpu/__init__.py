"""The C++ kernels of csrc/cpu, on the best instruction set that this CPU has."""

from fastformer.backends.cpu.backend import CpuBackend

BACKEND = CpuBackend()
