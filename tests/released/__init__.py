"""What released commits wrote, in a folder for each, and the tests that it still opens.

`write.py` made each folder. Never write one again to make a test pass: users hold the old files.
"""

from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))


def stored(pattern):
    return [path for release in RELEASES for path in sorted(release.glob(pattern))]


def label(path):
    """A test's id: the release, and the file within it."""
    return path.relative_to(Path(__file__).parent).as_posix()
