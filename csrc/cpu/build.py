"""Compiles the CPU extension with ninja: the kernels once per instruction set, then the binding.

setup.py runs this file, and so do the tests, for their sanitized and emulated builds.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import ninja
import pybind11

SOURCES = Path(__file__).resolve().parent

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
# Weakest first, which is also the link order. The linker keeps the first copy of a function that
# several builds share (from the standard library), and every CPU that calls it must run that copy.
INSTRUCTION_SETS = {
    "portable": [],
    "avx512_emulated": ["-DFF_EMULATE_AVX512", "-Wno-psabi"],
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_bf16": [*_AVX512, "-mavx512bf16"],
}
# Each of these adds AMX's products, and a second table of kernels, to the objects of another set.
_WITH_TILES = {"amx": "avx512_bf16", "amx_emulated": "avx512_emulated"}
_FLAGS = ["-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall"]
_FLAGS += ["-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing"]


def shipped_instruction_sets() -> list[str]:
    if platform.machine().lower() in ("x86_64", "amd64"):
        return ["portable", "avx2", "avx512", "avx512_bf16", *["amx"] * _assembles_amx()]
    return ["portable"]


def _assembles_amx() -> bool:
    """It takes binutils 2.36 or Clang 11, and only Linux is asked for the tiles."""
    command = [*compiler(), "-x", "c++", "-c", "-", "-o", os.devnull]
    probe = subprocess.run(
        command, input=b'asm("tilezero %tmm0");', capture_output=True, check=False
    )
    return sys.platform == "linux" and probe.returncode == 0


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "").strip() or "c++")
    if not shutil.which(command[0]):
        raise RuntimeError(
            f"fastformer's CPU kernels need a C++ compiler, and {command[0]!r} was not found. "
            "Install GCC 11 or later (`apt install g++`), or name a compiler in CXX."
        )
    return command


def _python_headers() -> str:
    folder = sysconfig.get_path("include")
    if not Path(folder, "Python.h").exists():
        raise RuntimeError(
            f"fastformer's CPU kernels need Python's headers, and {folder} has no Python.h. "
            "Install them (`apt install python3-dev`)."
        )
    return folder


def build(
    library: Path, folder: Path, instruction_sets: Sequence[str], extra_flags: Sequence[str] = ()
) -> None:
    """Build `library`, keeping intermediate files in `folder`."""
    flags = [*_FLAGS, f"-I{SOURCES}", *shlex.split(os.environ.get("CXXFLAGS", "")), *extra_flags]
    link_flags = ["-shared", *shlex.split(os.environ.get("LDFLAGS", "")), *extra_flags]
    if sys.platform == "darwin":  # Python's and OpenMP's symbols come from the running process
        flags += ["-Xpreprocessor", "-fopenmp"]
        link_flags += ["-undefined", "dynamic_lookup"]
    else:
        flags.append("-fopenmp")
        link_flags.append("-fopenmp")

    binding = SOURCES / "binding.cpp"
    includes = (pybind11.get_include(), _python_headers())
    binding_flags = [f"-isystem{path}" for path in includes]
    with_tiles = [base for name, base in _WITH_TILES.items() if name in instruction_sets]
    built = {*instruction_sets, *with_tiles}
    binding_flags += [f"-DFF_HAS_{name}" for name in sorted(built)]
    objects = {"binding.o": (binding, binding_flags)}
    for name, isa_flags in INSTRUCTION_SETS.items():
        if name in built:
            defines = [f"-DFF_ISA={name}", *["-DFF_AMX"] * (name in with_tiles)]
            for source in sorted(set(SOURCES.rglob("*.cpp")) - {binding}):
                objects[f"{name}/{source.stem}.o"] = (source, [*defines, *isa_flags])

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.ninja", "w") as file:
        writer = ninja.Writer(file, width=10**6)
        command = _quoted([*compiler(), *flags]) + " $flags -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", command, description="$out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{_quoted(compiler())} $in {_quoted(link_flags)} -o $out", "$out")
        for target, (source, own_flags) in objects.items():
            writer.build(target, "compile", str(source), variables={"flags": _quoted(own_flags)})
        writer.build(library.name, "link", list(objects))
    program = shutil.which("ninja") or str(Path(ninja.BIN_DIR, "ninja"))
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    if subprocess.run([program, "-C", str(folder), *jobs], check=False).returncode:
        raise RuntimeError(
            f"fastformer's CPU kernels did not build with {shlex.join(compiler())!r}; its messages "
            "are above. They need C++17 and OpenMP, as in GCC 11 or later (`apt install g++`)."
        )

    # A new file rather than new bytes in the old one, which a running process may have mapped.
    library.parent.mkdir(parents=True, exist_ok=True)
    os.replace(shutil.copy(folder / library.name, f"{library}.new"), library)


def _quoted(arguments: Sequence[str]) -> str:
    return shlex.join(arguments).replace("$", "$$")
