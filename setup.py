"""Builds the CPU extension and maps the source folders into the package."""

import os
import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        script = runpy.run_path("csrc/cpu/build.py")
        library = Path(self.get_ext_fullpath(extension.name))
        try:
            script["build"](library, Path(self.build_temp), script["shipped_instruction_sets"]())
        except RuntimeError as error:  # setuptools shows its own errors without a traceback
            raise CompileError(
                f"{error}\nTo install the GPU back ends alone, set FASTFORMER_SKIP_CPU_BUILD=1."
            ) from error


cpu_extension = Extension("fastformer._cpu", sorted(map(str, Path("csrc/cpu").rglob("*.cpp"))))

setup(
    packages=[
        *find_packages(include=["fastformer", "fastformer.*"]),
        "fastformer.csrc",
        "fastformer.triton_kernels",
    ],
    # An unrelated top-level `triton_kernels` is in wide use, so ours installs inside the package.
    package_dir={"fastformer.csrc": "csrc", "fastformer.triton_kernels": "triton_kernels"},
    package_data={"fastformer": ["py.typed"], "fastformer.csrc": ["cuda/**/*", "emulator/**/*"]},
    include_package_data=False,
    ext_modules=[] if os.environ.get("FASTFORMER_SKIP_CPU_BUILD") == "1" else [cpu_extension],
    cmdclass={"build_ext": BuildWithNinja},
)
