"""Hugging Face folders and safetensors files, in and out."""

from brojax.checkpoint._load import from_config, load
from brojax.checkpoint._rename import StoredAs
from brojax.checkpoint._save import save
from brojax.checkpoint._weights_file import load_weights, save_weights

__all__ = ["StoredAs", "from_config", "load", "load_weights", "save", "save_weights"]
