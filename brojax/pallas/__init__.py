"""Mosaic GPU kernels and their launchers. Private: call them through `brojax.ops`."""
