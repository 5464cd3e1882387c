"""Python or pytest in a process of its own, with or without AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastformer.backends.cuda import emulator

ROOT = Path(__file__).parents[3]


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """The exit status and the output."""
    output, _ = process.communicate()
    return process.returncode, output


def sanitizer_environment():
    """libstdc++ too, or the sanitizer would not find the exceptions that torch throws."""
    libraries = []
    for name in ("libasan.so", "libstdc++.so"):
        command = [*emulator.host_compiler(), f"-print-file-name={name}"]
        libraries.append(subprocess.check_output(command, text=True).strip())
        if not os.path.isabs(libraries[-1]):
            pytest.skip(f"the C++ compiler has no {name}")
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }


def assert_tests_pass(*arguments, **environment):
    """Returns the output. A failure shows every test that failed, after their tracebacks."""
    # A sanitizer writes to the real stderr.
    options = ("-q", "-rfE", "--tb=short", "--capture=sys", "-p", "no:cacheprovider")
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # they take a second to import
    status, output = finish(start("-m", "pytest", *options, *arguments, **environment))
    # pytest succeeds when all is skipped.
    if status or " passed" not in output.splitlines()[-1]:
        tracebacks, _, summary = output.partition("short test summary info")
        pytest.fail(f"{tracebacks[-20000:]}{summary}exit status {status}", pytrace=False)
    return output
