"""The launch path, which the interpreter does not cover, against a stand-in for the driver."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.cuda import processes

HERE = Path(__file__).parent


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="builds a libcuda")
@pytest.mark.usefixtures("compiler")
def test_tritons_launcher_against_a_recording_driver(tmp_path):
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(["c++", HERE / "recording_driver.cpp", *library], check=True)
    paths = {"LD_LIBRARY_PATH": str(tmp_path), "TRITON_LIBCUDA_PATH": str(tmp_path)}
    processes.assert_tests_pass(str(HERE / "launch_cases.py"), CUDA_VISIBLE_DEVICES="", **paths)
