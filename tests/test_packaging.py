"""The sdist, and a wheel built from it. None of this compiles the kernels."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

for _module in ("ninja", "pybind11"):
    pytest.importorskip(_module)
pytest.importorskip("setuptools", minversion="77")

ROOT = Path(__file__).parents[1]
WAY_OUT = "To install the GPU back ends alone, set FASTFORMER_SKIP_CPU_BUILD=1."


def run_python(code, folder, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=folder,
        env=os.environ | {"FASTFORMER_SKIP_CPU_BUILD": ""} | environment,
        capture_output=True,
        text=True,
    )


def build(kind, folder, **environment):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    return run_python(code, folder, **environment)


def sources(root, folder):
    files = (path for path in (root / folder).rglob("*") if path.is_file())
    return {
        path.relative_to(root).as_posix() for path in files if path.suffix not in (".pyc", ".so")
    }


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    """Unpacked. It is made in a copy, where no earlier build's list of files can fill a gap."""
    folder = tmp_path_factory.mktemp("packaging")
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "runs")
    copy = shutil.copytree(ROOT, folder / "copy", ignore=leftovers)
    result = build("sdist", copy)
    assert result.returncode == 0, result.stderr
    subprocess.run(["tar", "-xf", *copy.glob("dist/*.tar.gz"), "-C", folder], check=True)
    return next(folder.glob("fastformer-*"))


@pytest.fixture(scope="module")
def wheel(sdist):
    """Unpacked, and built as on a machine without a compiler."""
    result = build("wheel", sdist, FASTFORMER_SKIP_CPU_BUILD="1", CXX="no-such-compiler")
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(*sdist.glob("dist/*.whl")) as archive:
        archive.extractall(sdist.parent / "wheel")
    return sdist.parent / "wheel"


def test_the_sdist_holds_the_sources_and_no_binary(sdist):
    for folder in ("csrc", "fastformer", "triton_kernels", "tests"):
        assert sources(sdist, folder) == sources(ROOT, folder)
    assert not list(sdist.rglob("*.so"))


def test_the_wheel_holds_every_module_and_the_gpu_sources_under_one_name(wheel):
    mapped = ("triton_kernels", "csrc/cuda", "csrc/emulator")
    expected = {f"fastformer/{name}" for folder in mapped for name in sources(ROOT, folder)}
    expected |= sources(ROOT, "fastformer") | {"fastformer/csrc/__init__.py"}
    assert sources(wheel, "fastformer") == expected
    assert [path.name for path in wheel.iterdir() if path.suffix != ".dist-info"] == ["fastformer"]


def test_a_wheel_without_cpu_kernels_imports_and_falls_back(wheel):
    code = f"""
import sys
# An editable install would lend its extension.
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
from fastformer.backends.cuda import source
from fastformer.cli import main
assert str(source.CSRC).startswith({str(wheel.resolve())!r})
main(["info", "--json"])
"""
    result = run_python(code, wheel)
    assert result.returncode == 0, result.stderr
    rows = [row for row in json.loads(result.stdout)["backends"] if row["device"] == "cpu"]
    assert {row["backend"] for row in rows} == {"sdpa", "reference"}
    assert all("not built" in row["reason"] for row in rows)


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-compiler", "'no-such-compiler' was not found"), ("false", "C++17 and OpenMP")],
)
def test_a_missing_or_unfit_compiler_gets_advice(sdist, compiler, cause):
    result = build("wheel", sdist, CXX=compiler)
    assert result.returncode != 0
    for advice in (cause, "apt install g++", WAY_OUT):
        assert advice in result.stderr
    assert "Traceback" not in result.stderr


def test_missing_python_headers_get_advice(tmp_path, monkeypatch):
    script = runpy.run_path(str(ROOT / "csrc/cpu/build.py"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(RuntimeError, match=r"no Python\.h.*python3-dev"):
        script["build"](tmp_path / "_cpu.so", tmp_path, ["portable"])
