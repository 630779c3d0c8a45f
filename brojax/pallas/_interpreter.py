"""The switch that runs kernels in the Pallas interpreter, on any machine."""

import jax

# `with interpreting(True):` switches it on, and `interpreting.value` reads it. As a user context
# it is part of jit's cache key.
interpreting = jax.make_user_context(default_value=False)
