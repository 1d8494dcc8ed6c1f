"""The plugin API: everything besides `ensembler` and `ensembler.errors` that a plugin may import.

`extend.pyi` lists the names. Each is imported on first use, so that listing plugins loads neither JAX nor Keras.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("ensembler", __file__)
