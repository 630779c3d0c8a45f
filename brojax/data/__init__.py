"""Files, messages and images to batches, on the host, in NumPy."""

from brojax.data._load_processor import load_processor

__all__ = ["load_processor"]
