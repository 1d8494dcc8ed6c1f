"""A user-supplied Keras model as a backbone."""

import json
import secrets
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from ensembler import Backbone, Location
from ensembler.errors import InputError, RecipeError
from ensembler.extend import Model, Preprocessing, hash_array, hash_class_source, hash_file, hash_json, summarize_error

_MAX_CONFIG_BYTES = 2**28


class KerasModel(Backbone):
    """A custom Keras model: a .keras file or, in Python, a model object."""

    name = "keras"

    path: Location | None = Field(None, examples=["backbone.keras"])
    """The .keras file."""
    model: SkipJsonSchema[Any] = None
    preprocess: Preprocessing = "none"
    """The preprocessing that the model expects, applied to RGB in 0-255."""

    @model_validator(mode="after")
    def _validate_model_source(self) -> Self:
        if not (self.path.endswith(".keras") and self.model is None if self.path else hasattr(self.model, "layers")):
            raise RecipeError("expected either `path` (a file that ends in .keras) or, in Python, `model`.")
        return self

    @classmethod
    def expand_shorthand(cls, value: Any) -> dict[str, Any] | None:
        if isinstance(value, str):
            return {"path": value} if value.endswith(".keras") else None
        return {"model": value} if hasattr(value, "get_weights") else None

    def dump_options(self) -> dict[str, Any]:
        return {key: value for key, value in super().dump_options().items() if key != "model"}

    def preprocessing(self) -> Preprocessing:
        return self.preprocess

    def get_name_prefix(self) -> str:
        model_name = Path(self.path).stem if self.path else self.model.name
        return model_name + super().get_name_prefix().removeprefix(self.name)

    def _read_input_shape(self) -> Any:
        """Read a file's shape from its config.json, so that a cached run does not load the model."""
        if not self.path:
            return getattr(self.model, "input_shape", None)
        try:
            with zipfile.ZipFile(self.path) as archive, archive.open("config.json") as file:
                layers = json.loads(file.read(_MAX_CONFIG_BYTES))["config"].get("layers", [])
            shapes = [layer["config"]["batch_shape"] for layer in layers if layer["class_name"] == "InputLayer"]
        except (OSError, zipfile.BadZipFile, KeyError, ValueError, TypeError, AttributeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self.path} cannot be read as a Keras model: {cause}.") from None
        return shapes[0] if len(shapes) == 1 else shapes

    def _get_input_size(self) -> tuple[int | None, int | None]:
        shape = self._read_input_shape() or (None, None, None, 3)
        if len(shape) != 4 or shape[3] != 3:
            raise InputError(
                f"{self.path or self.get_name_prefix()} has the input shape {shape}; expected RGB images "
                "(batch, height, width, 3)."
            )
        return shape[1], shape[2]

    def get_default_size(self) -> tuple[int, int]:
        height, width = self._get_input_size()
        return height or self.size, width or self.size

    def check_size(self, height: int, width: int) -> None:
        fixed_size = self._get_input_size()
        if (fixed_size[0] or height, fixed_size[1] or width) != (height, width):
            raise RecipeError(
                f"the view {height}x{width} does not fit {self.path or self.get_name_prefix()}, which accepts only "
                f"{fixed_size[0]}x{fixed_size[1]}. For other sizes, build it on keras.Input((None, None, 3))."
            )

    def weights_fingerprint(self) -> str:
        if self.path:
            return hash_file(Path(self.path))
        from ensembler.extend import iter_layers

        layer_types: set[type] = {type(layer) for layer in (self.model, *iter_layers(self.model))}
        source_digests = sorted(
            hash_class_source(layer_type)
            for layer_type in layer_types
            if not layer_type.__module__.startswith("keras.")
        )
        if self.model.built:
            with suppress(NotImplementedError, TypeError):
                return hash_json(self.model.to_json(), source_digests, *map(hash_array, self.model.get_weights()))
        return secrets.token_hex()  # A model that Keras cannot serialize has no stable key, so it never hits the cache.

    def build(self, height: int, width: int) -> Model:
        if not self.path:
            return self.model
        from ensembler.extend import keras

        try:
            return keras.saving.load_model(self.path, compile=False, safe_mode=True)
        except Exception as error:  # Keras raises many exception types for an invalid file.
            cause = summarize_error(error)
            raise InputError(
                f"{self.path} cannot be loaded without running code from it, or is damaged: {cause}. "
                "If you trust it, load it in Python and pass the model object."
            ) from error
