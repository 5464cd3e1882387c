"""Runs a few lines of PTX as a kernel."""

import struct

import pytest

from fastformer.backends.cuda import emulator
from tests.ptx.interpreter import Kernel

SHARED_BYTES = 512
_KERNEL = """
.extern .shared .align 16 .b8 shared[];
.visible .entry snippet({parameters}) {{
  .local .align 4 .b8 local[8];
  .reg .pred %p<5>; .reg .b16 %h<5>; .reg .b32 %r<9>; .reg .b64 %d<5>;
  .reg .b32 thread, block, own; .reg .b64 at<5>;
  mov.u32 thread, %tid.x; mov.u32 block, %ctaid.x; shl.b32 own, thread, 2;
  {loads}
  {body}
}}
"""


def run(body, *tensors, threads=32, blocks=1):
    """`at0` points to the thread's row of the first tensor, `at1` of the second, and so on. `own`
    is the address of the thread's word in shared memory.
    """
    try:
        emulator.host_compiler()
    except RuntimeError as error:
        pytest.skip(str(error))
    loads = [
        f"ld.param.u64 at{i}, [tensor{i}]; mad.wide.u32 at{i}, thread, {tensor[0].nbytes}, at{i};"
        for i, tensor in enumerate(tensors)
    ]
    names = ", ".join(f".param .u64 tensor{i}" for i in range(len(tensors)))
    kernel = Kernel("snippet", _KERNEL.format(parameters=names, loads="\n".join(loads), body=body))
    addresses = struct.pack(f"{len(tensors)}Q", *(tensor.data_ptr() for tensor in tensors))
    storages = [tensor.untyped_storage() for tensor in tensors]
    kernel.launch(addresses, (blocks, 1, 1), threads, SHARED_BYTES, storages)
