"""The gated delta rule's kernels, one for each stage. They load on first use.

The chunked kernels take a whole number of chunks, and head sizes of 64 or 128. Their states are
transposed, [dv, dk], for the reason that `_algebra` gives.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
