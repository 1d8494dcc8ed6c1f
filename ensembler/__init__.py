"""Find which models to combine, how, and whether the gain is real.

`__init__.pyi` lists the public names. Each is imported on first use, so that `ensembler --help` does not wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
