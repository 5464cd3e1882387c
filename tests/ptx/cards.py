"""Puts the interpreter in a card's place behind both GPU back ends, for `pytest --ptx`."""

import ctypes
import functools
import struct
import weakref

import torch
from torch.utils._pytree import tree_leaves

from fastformer.backends.cuda import attention, emulator, nvrtc
from fastformer.backends.cuda.launch import EMULATE
from tests.ptx.interpreter import Kernel

# Pointers reach a kernel in structs and in tables too, but each was first asked of a tensor.
_addressed = weakref.WeakValueDictionary()
load = functools.cache(Kernel)


@functools.cache
def _ptx_of(variant, architecture):
    return nvrtc.build(variant, architecture).ptx.decode()


def install(patch, backend, architecture):
    """`patch` is a `pytest.MonkeyPatch`."""
    patch.setattr(torch.Tensor, "data_ptr", _noted_data_ptr)
    {"cuda": _install_cuda, "triton": _install_triton}[backend](patch, architecture)


def _noted_data_ptr(tensor, data_ptr=torch.Tensor.data_ptr):
    address = data_ptr(tensor)
    if address and tensor.is_cpu:
        storage = tensor.untyped_storage()
        _addressed[id(storage)] = storage
    return address


def _install_cuda(patch, architecture):
    patch.setenv(EMULATE, f"sm_{architecture}")
    patch.setattr(emulator, "launcher", _cuda_launcher)
    patch.setattr(attention, "_fitted", lambda first, _: nvrtc.without_spills(first, architecture))


def _cuda_launcher(variant, architecture):
    kernel = load(variant.name, _ptx_of(variant, architecture))

    def launch(params, *grid):
        parameters = ctypes.string_at(params, ctypes.sizeof(variant.params))
        kernel.launch(parameters, grid, variant.threads, variant.shared_bytes, _addressed.values())

    return launch


def _install_triton(patch, architecture):
    from fastformer.backends.triton import launch

    class Card(launch.Card):
        def _run(self, job):
            binary = self.binary(job)
            block = 32 * binary.metadata.num_warps, binary.metadata.shared
            parameters = _triton_parameters(job.arguments)
            kernel = load(binary.name, binary.asm["ptx"])
            kernel.launch(parameters, (job.programs, 1, 1), *block, _addressed.values())

    card = Card(architecture, processors=1)
    patch.setattr(launch, "card_of", lambda device: card)
    patch.setattr(launch, "INTERPRETED", True)  # so the back end takes CPU tensors


def _triton_parameters(arguments):
    """Triton adds two pointers to scratch memory, which these kernels do not use."""
    leaves = [each for each in tree_leaves(arguments) if each is not None]
    values = [each.data_ptr() if torch.is_tensor(each) else each for each in (*leaves, 0, 0)]
    return struct.pack("".join("f" if type(each) is float else "q" for each in values), *values)
