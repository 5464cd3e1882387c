"""The core tests again, on a build with AddressSanitizer and UBSan.

It holds this CPU's best instruction set, and AVX-512's widths and bf16 pairs in plain C++, so that
those layouts are checked on machines that lack the instructions.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from fastformer.backends.cpu import BACKEND

ROOT = Path(__file__).parents[3]
FLAGS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# These only shorten the compilation.
FLAGS += ["--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"]
FLAGS += ["-fno-tree-pta", "-fira-algorithm=priority", "-fno-inline-functions-called-once"]
INSTRUCTION_SETS = [*BACKEND.instruction_sets[:1], "avx512_emulated"]


def runtime_library(compiler, name):
    path = subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
    if not os.path.isabs(path):
        pytest.skip(f"the compiler has no {name}")
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer's runtime")
def test_core_suite(tmp_path):
    for module in ("ninja", "pybind11"):
        pytest.importorskip(module)
    script = runpy.run_path(str(ROOT / "csrc/cpu/build.py"))
    try:
        compiler = script["compiler"]()
    except RuntimeError as error:
        pytest.skip(str(error))
    preload = [runtime_library(compiler, name) for name in ("libasan.so", "libstdc++.so")]
    library = tmp_path / "_cpu.so"
    script["build"](library, tmp_path / "objects", INSTRUCTION_SETS, FLAGS)

    environment = os.environ | {
        "OTHER_CPU_BUILD": str(library),
        "FASTFORMER_CPU_ISA": INSTRUCTION_SETS[0],
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    command = [sys.executable, "-m", "pytest", "-p", "tests.backends.cpu.other_build", "-xvs"]
    command += [
        "-m",
        "core",
        "-k",
        " or ".join(INSTRUCTION_SETS),
        "tests/ops",
        "tests/backends/cpu",
    ]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    for name in INSTRUCTION_SETS:
        assert len(re.findall(rf"\b{name}\b.* PASSED", result.stdout)) > 200, name
