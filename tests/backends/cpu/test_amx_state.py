"""Permission to use AMX's tiles, the state that they are left in, and their build."""

import runpy
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "csrc/cpu"


@pytest.fixture
def script():
    for module in ("ninja", "pybind11"):
        pytest.importorskip(module)
    script = runpy.run_path(str(SOURCES / "build.py"))
    try:
        script["compiler"]()
    except RuntimeError as error:
        pytest.skip(str(error))
    return script


def reports(script, folder, *flags):
    flags = ("-std=c++17", "-w", f"-I{SOURCES}", "-DFF_ISA=test", *flags)
    source, program = HERE / "amx_state.cpp", folder / "amx_state"
    subprocess.run([*script["compiler"](), *flags, source, "-o", program], check=True)
    lines = subprocess.check_output([program], text=True).splitlines()
    return dict(line.split(": ", 1) for line in lines)


def test_a_lease_restores_what_it_found_and_the_emulator_faults(script, tmp_path):
    assert reports(script, tmp_path, "-DFF_EMULATE_AVX512", "-Wno-psabi") == {
        "unasked": "AMX would fault: Linux was not asked for the tiles",
        "another configuration returns": "yes",
        "mismatched": "AMX would fault: the shapes do not match",
        "none returns": "yes",
        "released": "AMX would fault: a tile is not configured",
        "too tall": "AMX would fault: a tile is too large",
    }


def test_a_refusal_is_an_error_before_any_tile_is_touched(script, tmp_path):
    if "amx" not in script["shipped_instruction_sets"]():
        pytest.skip("AMX is not built here")
    assert reports(script, tmp_path)["leased"].startswith("Linux refused this process AMX's tiles")


def test_an_assembler_that_knows_no_tiles_builds_the_rest(script, monkeypatch):
    usual = script["shipped_instruction_sets"]()
    if "amx" not in usual:
        pytest.skip("AMX is not built here")
    monkeypatch.setenv("CXX", " ".join([*script["compiler"](), "-Wa,-march=znver2"]))
    assert [*script["shipped_instruction_sets"](), "amx"] == usual
