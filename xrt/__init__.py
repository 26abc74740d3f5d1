"""Measure and check a multi-host TPU pod from one Ray job."""

import lazy_loader

from xrt.version import VERSION

__version__ = VERSION
# __init__.pyi lists the names. Each loads on first use, so that reading results imports neither JAX nor Ray.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
