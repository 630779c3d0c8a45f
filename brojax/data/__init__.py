"""Files, messages and images to batches, on the host, in NumPy."""

from brojax.data._dataset import load_dataset
from brojax.data._load_processor import load_processor

__all__ = ["load_dataset", "load_processor"]
