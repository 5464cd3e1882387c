"""The core tests again, on a build with AddressSanitizer and UBSan.

One build holds this CPU's best instruction set. Another has AVX-512's widths and bf16 pairs and
AMX's tiles in plain C++, so that those layouts are checked on machines that lack the instructions.
"""

import re
import runpy
import sys
from pathlib import Path

import pytest

from fastformer.backends.cpu import BACKEND
from tests.backends.cuda import processes

ROOT = Path(__file__).parents[3]
FLAGS = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# These only shorten the compilation.
FLAGS += ["--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"]
FLAGS += ["-fno-tree-pta", "-fira-algorithm=priority", "-fno-inline-functions-called-once"]
BEST = list(BACKEND.instruction_sets[:1])
TILES = "amx_emulated"  # it differs from avx512_emulated only in what test_amx.py runs


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer's runtime")
@pytest.mark.parametrize(
    ("sets", "tiles"),
    [
        pytest.param(BEST or ["avx512_emulated"], [], id="best"),
        pytest.param(["avx512_emulated"], [TILES], id="emulated", marks=pytest.mark.exhaustive),
    ],
)
def test_core_suite(tmp_path, sets, tiles):
    for module in ("ninja", "pybind11"):
        pytest.importorskip(module)
    script = runpy.run_path(str(ROOT / "csrc/cpu/build.py"))
    try:
        script["compiler"]()
    except RuntimeError as error:
        pytest.skip(str(error))
    environment = processes.sanitizer_environment()
    environment["ASAN_OPTIONS"] += ":allocator_may_return_null=1"
    library = tmp_path / "_cpu.so"
    script["build"](library, tmp_path / "objects", [*sets, *tiles], FLAGS)

    # `-k` matches parts of names, and a set's may be part of that of the tiles.
    selection = f"not {TILES} and ({' or '.join(sets)}) or {TILES} and test_amx"
    output = processes.assert_tests_pass(
        *("tests/ops", "tests/backends/cpu", "-p", "tests.backends.cpu.other_build", "-vv"),
        *("-m", "core", "-k", selection),
        OTHER_CPU_BUILD=str(library),
        FASTFORMER_CPU_ISA=sets[0],
        **environment,
    )
    for name, least in (dict.fromkeys(sets, 200) | dict.fromkeys(tiles, 20)).items():
        assert len(re.findall(rf"\b{name}\b.* PASSED", output)) > least, name
