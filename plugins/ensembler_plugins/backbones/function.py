"""A Python function as a backbone."""

import inspect
import secrets
import threading
from typing import Any, Self

import numpy as np
from pydantic import model_validator
from pydantic.json_schema import SkipJsonSchema

from ensembler import Encoder
from ensembler.errors import PluginError, RecipeError
from ensembler.extend import Array, ImageFunction, Modality, TextFunction, hash_json, summarize_error

_CALL_LOCK = threading.RLock()
"""A user's function need not be thread-safe, and may start threads of its own."""


class FunctionEncoder(Encoder):
    """In Python, a function from a batch of images or strings to `(batch, features)`."""

    name = "function"

    function: SkipJsonSchema[Any] = None
    modality: Modality | None = None
    """What the function takes. By default images, unless the source has only text."""
    cache_key: str | None = None
    """A key for reusing features across runs. Change it whenever the function's output changes. By default, features
    are never reused, because a function can depend on any state."""

    _run_key: str = ""

    @model_validator(mode="after")
    def _validate_function(self) -> Self:
        if not callable(self.function):
            raise RecipeError("expected `function`, a callable. Only Python can pass it, and a saved recipe omits it.")
        self._run_key = secrets.token_hex()  # Each run validates its backbones, even if it reuses an instance.
        return self

    @classmethod
    def expand_shorthand(cls, value: Any) -> dict[str, Any] | None:
        return {"function": value} if callable(value) and not inspect.isclass(value) else None

    @property
    def runs_code(self) -> bool:
        return True

    def dump_options(self) -> dict[str, Any]:
        return {key: value for key, value in super().dump_options().items() if key != "function"}

    def get_modality(self) -> Modality:
        return self.modality or "image"

    def with_default_modality(self, modality: Modality) -> Self:
        return self.model_copy(update={"modality": self.modality or modality})

    def get_name_prefix(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).strip("<>_") or self.name

    def fingerprint(self) -> str:
        return hash_json(self.name, self.get_name_prefix(), self.get_modality(), self.cache_key or self._run_key)

    def load_image_function(self, height: int, width: int) -> ImageFunction:
        return lambda images: self._call_function(np.array(images, np.float32))  # The function may modify the copy.

    def load_text_function(self) -> TextFunction:
        return lambda texts: self._call_function(list(texts))

    def _call_function(self, batch: Array | list[str]) -> Array:
        description = f"The backbone {self.get_name_prefix()!r}"
        batch_description = "a list of strings" if isinstance(batch, list) else f"float32 images {batch.shape} in 0-255"
        row_count = len(batch)
        try:
            with _CALL_LOCK:
                features = np.asarray(self.function(batch)).astype(np.float32)  # A copy, as it may reuse its buffer.
        except Exception as error:  # A user's function may raise anything.
            raise PluginError(
                f"{description} failed on {batch_description}: {type(error).__name__}: {summarize_error(error)}."
            ) from error
        if features.ndim != 2 or len(features) != row_count or not features.size:
            raise PluginError(
                f"{description} returned the shape {features.shape} for {batch_description}; "
                f"expected ({row_count}, features)."
            )
        return features
