"""Whether calls are being recorded into a graph that has to run without fastformer."""

from fastformer.backends.switches import is_exporting

__all__ = ["is_exporting"]
