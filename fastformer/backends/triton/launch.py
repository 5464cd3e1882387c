"""Compiles kernels and launches them.

Triton's own dispatch inspects every argument and recompiles when an integer becomes 1 or a multiple
of 16. Here a kernel is specialised on types, compile-time arguments and the alignment that its
views declare, and on nothing else. No length matters then, and no card is needed to compile.
"""

import functools
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch.utils._pytree import tree_flatten, tree_unflatten
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fastformer.backends import nvidia, recording
from fastformer.backends.recording import Buffer
from fastformer.backends.triton.tiles import OLDEST_ARCHITECTURE
from fastformer.triton_kernels.numerics import INTERPRETED
from fastformer.triton_kernels.view import View

_MOST_PROGRAMS = 2**31 - 1
# Outside debug mode, checks for overflow are generated only to be thrown away.
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}
_SCALAR_TYPES = {int: "i64", float: "fp32", type(None): "constexpr"}
_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]  # tensors, views, ints, floats, None, and named tuples of these
    constants: tuple[Any, ...]  # the kernel's last parameters, which are compiled in
    warps: int = 4
    stages: int = 1  # of the load pipeline
    # Leaner (constants, warps, stages) for the same grid, tried while code spills or is too big.
    fallbacks: tuple[tuple[tuple[Any, ...], int, int], ...] = ()

    def identity(self) -> tuple[Any, ...]:
        """Equal for launches that share their compiled code."""
        return self.kernel.fn, _types(self.arguments), self.constants, self.warps, self.stages


def _types(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        [
            kind
            if (kind := type(argument)) in _SCALAR_TYPES
            else (argument.pointer.dtype, argument.alignment)
            if kind is View
            else _types(argument)
            if isinstance(argument, tuple)
            else argument.dtype
            for argument in arguments
        ]
    )


def _source(launch: Launch) -> ASTSource:
    constants: dict[tuple[int, ...], Any] = {}
    attributes: dict[tuple[int, ...], Any] = {}

    def type_of(argument: Any, path: tuple[int, ...]) -> Any:
        if argument is None:
            constants[path] = None
        if isinstance(argument, (torch.Tensor, Buffer)):
            return _POINTER_TYPES[argument.dtype]
        if not isinstance(argument, tuple):
            return _SCALAR_TYPES[type(argument)]
        if isinstance(argument, View):
            address = argument.alignment * argument.pointer.itemsize
            attributes[(*path, 0)] = [["tt.divisibility", address]]
            for axis in range(len(argument.strides)):
                attributes[(*path, 1, axis)] = [["tt.divisibility", argument.alignment]]
        types = [type_of(member, (*path, index)) for index, member in enumerate(argument)]
        return type(argument)(*types) if hasattr(argument, "_fields") else tuple(types)

    types = [type_of(argument, (index,)) for index, argument in enumerate(launch.arguments)]
    for constant in launch.constants:
        constants[(len(types),)] = constant
        types.append("constexpr")
    signature = dict(zip(launch.kernel.arg_names, types, strict=True))
    return ASTSource(launch.kernel, signature, constants, attributes)


def dump(binary: Any, option: str) -> str:
    """What the cuobjdump inside Triton prints for a compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def registers_and_spills(binary: Any) -> tuple[int, int]:
    """Of one thread; spills are in bytes."""
    usage = dict(re.findall(r"(\w+):(\d+)", dump(binary, "--dump-resource-usage")))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


class Card:
    """Where launches go."""

    def __init__(self, architecture: int, processors: int) -> None:
        self.architecture = architecture
        self.processors = processors
        self._binaries: dict[tuple[Any, ...], Any] = {}
        self._lock = threading.Lock()

    def launch(self, launch: Launch) -> None:
        if launch.programs > _MOST_PROGRAMS:
            raise RuntimeError(
                f"{launch.programs} tiles are too many for one launch; split the batch"
            )
        record = recording.current.record
        if launch.programs:
            self._run(launch) if record is None else self._record(launch, record)

    def _record(self, launch: Launch, record: recording.Record) -> None:
        leaves, structure = tree_flatten(launch.arguments)

        def replay(*leaves: Any) -> None:
            self._run(launch._replace(arguments=tree_unflatten(leaves, structure)))

        record.call(replay, *leaves)

    def _run(self, launch: Launch) -> None:
        raise NotImplementedError

    def binary(self, launch: Launch) -> Any:
        key = launch.identity()
        binary = self._binaries.get(key)
        if binary is None:
            with self._lock:
                binary = self._binaries.get(key) or self._compile(launch)
                self._binaries[key] = binary
        return binary

    def _compile(self, launch: Launch) -> Any:
        target = GPUTarget("cuda", self.architecture, 32)
        fitting = []
        first = launch.constants, launch.warps, launch.stages
        for constants, warps, stages in (first, *launch.fallbacks):
            options = {"num_warps": warps, "num_stages": stages, **_OPTIONS}
            binary = triton.compile(_source(launch._replace(constants=constants)), target, options)
            if binary.metadata.shared <= nvidia.card(self.architecture).shared_per_block:
                spills = registers_and_spills(binary)[1] if launch.fallbacks else 0
                if not spills:
                    return binary
                fitting.append((spills, binary))
        if not fitting:
            raise RuntimeError(
                f"{binary.name} needs {binary.metadata.shared} bytes of shared memory, "
                f"which sm_{self.architecture} does not have"
            )
        return min(fitting, key=lambda candidate: candidate[0])[1]


class Gpu(Card):
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        super().__init__(10 * properties.major + properties.minor, properties.multi_processor_count)
        self._index = index
        self._thread = threading.local()

    def _compile(self, launch: Launch) -> Any:
        binary = super()._compile(launch)
        binary[1, 1, 1]  # loads it onto the current device, which is not safe outside the lock
        return binary

    def _run(self, launch: Launch) -> None:
        self._on_card(
            lambda: self._runner(launch)(
                *launch.arguments, *launch.constants, stream=self._stream()
            )
        )

    def _record(self, launch: Launch, record: recording.Record) -> None:
        """Triton's launcher takes plain tuples, and an address in a tensor's place."""
        tuples: list[tuple[list[Any], list[Any], list[Any]]] = []  # the innermost first
        used: list[int] = []

        def describe(members: tuple[Any, ...]) -> int:
            pointers, inner = [], []
            for place, member in enumerate(members):
                if type(member) is Buffer:
                    used.append(member.data_ptr())
                    pointers.append((place, *recording.split_address(used[-1])))
                elif isinstance(member, tuple) and (index := describe(member)) >= 0:
                    inner.append((place, index))
            if not (pointers or inner):
                return -1
            template = list(members)
            for place, *_ in (*pointers, *inner):
                template[place] = None
            tuples.append((template, pointers, inner))
            return len(tuples) - 1

        describe((*launch.arguments, *launch.constants))
        runner, card, thread = (
            self._on_card(lambda: self._runner(launch)),
            self._index,
            self._thread,
        )

        def replay(addresses: list[int]) -> None:
            built: list[tuple[Any, ...]] = []
            for template, pointers, inner in tuples:
                members = template.copy()
                for place, allocation, offset in pointers:
                    members[place] = addresses[allocation] + offset
                for place, index in inner:
                    members[place] = built[index]
                built.append(tuple(members))
            if torch._C._cuda_getDevice() == card and hasattr(thread, "has_context"):
                runner(*built[-1], stream=torch._C._cuda_getCurrentRawStream(card))
            else:
                self._on_card(lambda: runner(*built[-1], stream=self._stream()))

        record.launch(replay, used)

    def _runner(self, launch: Launch) -> Any:
        return self.binary(launch)[launch.programs, 1, 1]

    def _stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self._index)

    def _on_card(self, action: Callable[[], Any]) -> Any:
        previous = torch._C._cuda_getDevice()
        if previous != self._index or not hasattr(self._thread, "has_context"):
            # Left to itself, Triton gives a thread that has no context that of device 0.
            torch.cuda.set_device(self._index)
            self._thread.has_context = True
        try:
            return action()
        finally:
            if previous != self._index:
                torch.cuda._maybe_exchange_device(previous)  # which makes no context there


class Interpreter(Card):
    """Runs the tiles of the oldest card, on so few processors that small inputs fill them."""

    def __init__(self) -> None:
        super().__init__(OLDEST_ARCHITECTURE, processors=1)

    def _run(self, launch: Launch) -> None:
        import numpy  # which only the interpreter needs

        # The interpreter's state is global, and masked lanes overflow by design.
        with self._lock, numpy.errstate(all="ignore"):
            launch.kernel[(launch.programs,)](*launch.arguments, *launch.constants)


_INTERPRETER = Interpreter()


@functools.cache
def card_of(device: torch.device) -> Card:
    return _INTERPRETER if INTERPRETED else Gpu(device.index)
