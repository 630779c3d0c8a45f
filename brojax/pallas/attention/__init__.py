"""Flash attention. The kernels load on first use, since importing Mosaic GPU is slow."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
