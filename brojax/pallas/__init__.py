"""Mosaic GPU kernels for Hopper and their launchers. Private: call them through `brojax.ops`."""
