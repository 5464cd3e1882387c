"""The package's version, and the oldest torch and transformers that it accepts."""

__version__ = "0.1.0"
OLDEST_TORCH = "2.8"
OLDEST_TRANSFORMERS = "5.5"
