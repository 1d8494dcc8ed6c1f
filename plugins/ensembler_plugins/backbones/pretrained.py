"""Creates a backbone class for each `ModelSpec`, and resolves its weights."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from ensembler import Backbone, Location
from ensembler.errors import RecipeError
from ensembler.extend import Model, Pooling, Preprocessing, hash_file, hash_json
from ensembler_plugins.backbones import huggingface
from ensembler_plugins.backbones.configuration import (
    CONFIG_FILE,
    PREPROCESSOR_FILE,
    PortSettings,
    read_config,
    resolve_settings,
)
from ensembler_plugins.backbones.model_specs import MODEL_SPECS, ModelSpec

_KERAS_SUFFIXES = (".h5", ".keras")
_TORCH_SUFFIX = ".safetensors"


def _validate_weights_source(value: Any, handler: ValidatorFunctionWrapHandler) -> str:
    text = handler(value)
    if text in ("imagenet", "random") or re.fullmatch(r"hf:[\w.-]+/[\w.-]+(@[\w.-]+(/\w[\w.-]*)*)?", text):
        return text
    if text.endswith((*_KERAS_SUFFIXES, _TORCH_SUFFIX)):
        return TypeAdapter(Location).validate_python(value)
    raise RecipeError(
        "expected imagenet, random, hf:OWNER/NAME, or a file that ends in .h5, .keras or .safetensors; "
        f"found {text!r:.80}."
    )


WeightsSource = Annotated[
    str,
    WrapValidator(_validate_weights_source),
    Field(
        description="`imagenet` (from Keras), `hf:OWNER/NAME` with an optional `@REVISION`, a file, or `random`.",
        examples=["random"],
    ),
]


class PretrainedBackbone(Backbone):
    spec: ClassVar[ModelSpec]

    weights: WeightsSource = "imagenet"
    config: Location | None = None
    """The config.json of timm or transformers weights. By default, the one in the same directory."""
    seed: int = Field(0, ge=0)
    """The seed for `weights: random`."""

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if self.has_torch_weights and not self.spec.port:
            ported = ", ".join(spec.name for spec in MODEL_SPECS if spec.port)
            raise RecipeError(f"only {ported} accept hf: or .safetensors weights. {self.describe_alternatives()}")
        if self.config and not self.has_torch_weights:
            raise RecipeError(f"`config` applies only to hf: or .safetensors weights; found {self.weights!r}.")
        if self.weights == "imagenet" and not self.spec.preprocessing:
            raise RecipeError(f"Keras has no ImageNet weights for {self.name}. {self.describe_alternatives()}")
        return self

    @property
    def has_torch_weights(self) -> bool:
        return self.weights.startswith("hf:") or self.weights.endswith(_TORCH_SUFFIX)

    @property
    def is_format_1(self) -> bool:
        """Whether it was unpickled from a format 1 result, whose head was fitted on that version's features."""
        return "config" not in vars(self)

    def describe_alternatives(self) -> str:
        sources = [
            source for source in (*_list_download_sources(self.spec), "the path of a file") if source != self.weights
        ]
        return f"For {self.name}, `weights` may be {', '.join(sources)}, or random for an untrained network."

    def preprocessing(self) -> Preprocessing:
        return "torch" if self.has_torch_weights else self.spec.preprocessing or "torch"

    def _resolve_weights_path(self) -> Path | None:
        if self.weights.startswith("hf:"):
            return huggingface.download_file(
                self.weights.removeprefix("hf:"), huggingface.WEIGHTS_FILE, self.describe_alternatives()
            )
        return None if self.weights in ("imagenet", "random") else Path(self.weights)

    def _find_config_files(self) -> tuple[Path | None, Path | None]:
        """Return the paths of the model's and the preprocessor's configuration. Either may be absent."""
        if self.weights.startswith("hf:") and not self.config:
            source = self.weights.removeprefix("hf:")
            config_path = huggingface.download_file(source, CONFIG_FILE, self.describe_alternatives())
            if "architecture" in read_config(config_path):  # timm keeps its preprocessing in the same file.
                return config_path, None
            return config_path, huggingface.download_optional_file(
                source, PREPROCESSOR_FILE, self.describe_alternatives()
            )
        config_path = Path(self.config) if self.config else Path(self.weights).with_name(CONFIG_FILE)
        preprocessor_path = config_path.with_name(PREPROCESSOR_FILE)
        return (
            config_path if self.config or config_path.exists() else None,
            preprocessor_path if preprocessor_path.exists() else None,
        )

    def _resolve_settings(self) -> PortSettings:
        if not self.has_torch_weights or self.is_format_1:
            return PortSettings()
        config_paths, weights_path = self._find_config_files(), self._resolve_weights_path()
        assert weights_path is not None
        return resolve_settings(self.spec, self.pooling, weights_path, *config_paths)

    def weights_fingerprint(self) -> str:
        settings = self._resolve_settings()
        if file := self._resolve_weights_path():
            return hash_json(hash_file(file), settings.model_dump(), self.is_format_1)
        return f"random, seeded by {self.seed}" if self.weights == "random" else self.weights

    def build(self, height: int, width: int) -> Model:
        from ensembler_plugins.backbones import keras_applications, timm_architectures, torch_weights

        settings = self._resolve_settings()
        file, seed = self._resolve_weights_path(), self.seed if self.weights == "random" else None
        # ConvNeXt normalizes after pooling, so the last layer must be pooled inside the model.
        pooling = None if self.layer or self.pooling == "cls" else self.pooling
        if self.spec.port and (self.has_torch_weights or not self.spec.preprocessing):
            model = timm_architectures.build_ported_model(self.spec.port, height, width, pooling, seed, settings)
        elif self.weights == "imagenet":
            return keras_applications.build_pretrained_model(
                self.name, height, width, pooling, self.describe_alternatives()
            )
        else:
            model = keras_applications.build_untrained_model(self.name, height, width, pooling, seed)
        if file and self.has_torch_weights:
            torch_weights.load_torch_weights(model, file, self.name)
        elif file:
            keras_applications.load_keras_weights(model, file, self.name, force_rescaling=self.is_format_1)
        return model


def _list_download_sources(spec: ModelSpec) -> list[str]:
    return [*(["imagenet"] if spec.preprocessing else []), *([f"hf:{spec.repo}"] if spec.repo else [])]


def _create_backbone_class(spec: ModelSpec) -> type[Backbone]:
    mode = "built-in" if spec.preprocessing == "none" else spec.preprocessing or "torch"
    namespace: dict[str, Any] = {
        "__doc__": (
            f"{spec.feature_count} features; size {spec.size}, at least {spec.min_size}; {mode} preprocessing; "
            f"weights {' or '.join(_list_download_sources(spec))}."
        ),
        "__module__": __name__,
        "__annotations__": {"weights": WeightsSource, "pooling": Pooling},
        "name": spec.name,
        "spec": spec,
        "size": spec.size,
        "smallest": spec.min_size,
        "has_size_specific_weights": spec.name in ("MobileNet", "MobileNetV2"),
        "weights": _list_download_sources(spec)[0],
        "pooling": spec.pooling,
    }
    return type(spec.name, (PretrainedBackbone,), namespace)


PRETRAINED_BACKBONES = {spec.name: _create_backbone_class(spec) for spec in MODEL_SPECS}
globals().update(PRETRAINED_BACKBONES)  # Lets pickle find these classes by name on workers.
