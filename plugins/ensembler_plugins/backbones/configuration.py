"""The configuration of timm or transformers weights: the settings that tensor names and shapes do not reveal.

Every setting that affects the features is either applied or rejected. Importing this module does not load Keras.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, ValidationError

from ensembler.errors import InputError
from ensembler.extend import IMAGENET_MEAN, IMAGENET_STD, Pooling
from ensembler_plugins.backbones.model_specs import ModelSpec

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"


def _broadcast_channels(value: Any) -> Any:
    return np.broadcast_to(value, 3).tolist()


_Mean = Annotated[tuple[float, float, float], BeforeValidator(_broadcast_channels)]
_StandardDeviation = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_broadcast_channels)]


class PortSettings(BaseModel):
    """The settings of a model in `timm_architectures`. Its input is `(pixel * rescale_factor - mean) / std`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    pad_type: Literal["", "same"] = ""
    """`same` is TensorFlow's padding. The default pads both sides equally."""
    batch_norm_epsilon: PositiveFloat = 1e-5
    layer_norm_epsilon: PositiveFloat = 1e-6
    head_count: Annotated[int, Field(gt=0)] = 6
    rescale_factor: PositiveFloat = 1 / 255
    mean: _Mean = IMAGENET_MEAN
    std: _StandardDeviation = IMAGENET_STD


@dataclass(frozen=True)
class _Architecture:
    port: str
    settings: Mapping[str, Any]
    """Overrides of the defaults of `PortSettings`."""
    applied_arguments: Mapping[str, str]
    """The field of `PortSettings` for each argument that is applied."""
    fixed_arguments: Mapping[str, Any]
    """The only value that the port implements for each of these arguments."""


_TIMM_FIXED_ARGUMENTS = {"in_chans": 3, "output_stride": 32, "features_only": False}
_EFFICIENTNET_ARGUMENTS = {"pad_type": "pad_type", "bn_eps": "batch_norm_epsilon"}
_DINOV2_WIDTH = 384
_ARCHITECTURES = {
    "resnet18": _Architecture("resnet18", {}, {}, _TIMM_FIXED_ARGUMENTS | {"act_layer": "relu"}),
    "resnet50": _Architecture("resnet50", {}, {}, _TIMM_FIXED_ARGUMENTS | {"act_layer": "relu"}),
    "efficientnet_b0": _Architecture("efficientnet_b0", {}, _EFFICIENTNET_ARGUMENTS, _TIMM_FIXED_ARGUMENTS),
    "tf_efficientnet_b0": _Architecture(
        "efficientnet_b0",
        {"pad_type": "same", "batch_norm_epsilon": 1e-3},
        _EFFICIENTNET_ARGUMENTS,
        _TIMM_FIXED_ARGUMENTS,
    ),
    "convnext_tiny": _Architecture(
        "convnext_tiny", {}, {"norm_eps": "layer_norm_epsilon"}, _TIMM_FIXED_ARGUMENTS | {"act_layer": "gelu"}
    ),
    "dinov2": _Architecture(
        "dinov2",
        {},
        {"num_attention_heads": "head_count", "layer_norm_eps": "layer_norm_epsilon"},
        {
            "hidden_act": "gelu",
            "hidden_size": _DINOV2_WIDTH,
            "num_channels": 3,
            "num_hidden_layers": 12,
            "num_register_tokens": 0,
            "patch_size": 14,
            "qkv_bias": True,
            "use_swiglu_ffn": False,
        },
    ),
}
_IGNORED_ARGUMENTS = frozenset(
    [
        "bn_momentum",
        "drop_block_rate",
        "drop_connect_rate",
        "drop_path_rate",
        "drop_rate",
        "exportable",
        "head_init_scale",
        "ls_init_value",
        "num_classes",
        "pretrained",
        "scriptable",
        "zero_init_last",
    ]
)
"""timm's `model_args` that affect only initialization, training or the classifier."""

_STEM_SIGNS = {
    "efficientnet_b0": "e2713896db6db7cae4e8783e1e04b2592c007f80170bbffc81c14072391c9a5e",  # ra_in1k
    "tf_efficientnet_b0": "3aef84dc6e1f0da69a6d715c9e05f003fe0820817fc4000fc473f8a6197c2965",  # ns_jft_in1k
}
"""The signs of the first 256 values of `conv_stem.weight` in timm's published weights, as packed bits."""
_MIN_SIGN_AGREEMENT = 0.8
"""Fine-tuning changes few signs, and the two published checkpoints agree in 0.54 of them."""


def read_config(path: Path | None) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if `path` is None."""
    try:
        config = json.loads(path.read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} cannot be read: expected a JSON object, found {type(config).__name__}.")
    return config


def _infer_architecture(weights_path: Path, spec: ModelSpec) -> str | None:
    """Identify weights whose configuration names no architecture, by their metadata or their published origin."""
    try:
        with safetensors.safe_open(weights_path, "np") as file:
            if architecture := (file.metadata() or {}).get("architecture"):
                return architecture
            if spec.port not in _STEM_SIGNS:
                return spec.port
            signs = file.get_tensor("conv_stem.weight").ravel() > 0
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{weights_path} does not contain weights for {spec.name}: {error}.") from error
    for architecture, packed in _STEM_SIGNS.items():
        expected = np.unpackbits(np.frombuffer(bytes.fromhex(packed), np.uint8))
        if np.mean(np.resize(signs, len(expected)) == expected) >= _MIN_SIGN_AGREEMENT:
            return architecture
    raise InputError(
        f"{weights_path} has no {CONFIG_FILE} that names its architecture, and {' and '.join(_STEM_SIGNS)} have the "
        f"same tensors but different padding. Save a {CONFIG_FILE} such as "
        f'{{"architecture": "{spec.port}"}} beside it, or anywhere and name it in the backbone\'s `config` option.'
    )


def _read_arguments(architecture: _Architecture, config: Mapping[str, Any], pooling: Pooling) -> dict[str, Any]:
    """Return the settings from transformers' top-level keys and timm's `model_args`."""
    applied, fixed = architecture.applied_arguments, architecture.fixed_arguments
    arguments = {key: config[key] for key in (*applied, *fixed) if key in config} | (config.get("model_args") or {})
    for key, value in arguments.items():
        if key == "global_pool":
            if value not in ("", "avg", pooling):
                raise ValueError(f"it sets global_pool={value!r}, but the backbone's `pooling` is {pooling!r}")
        elif not (key in applied or key in _IGNORED_ARGUMENTS or value is None or value == fixed.get(key)):
            expected = f"only {fixed[key]!r} is supported" if key in fixed else "that argument is not supported"
            raise ValueError(f"it sets {key}={value!r}, and {expected}")
    return {field: arguments[key] for key, field in applied.items() if arguments.get(key) is not None}


def _read_normalization(config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> dict[str, Any]:
    """Return `mean`, `std` and `rescale_factor`. Where several keys state one of them, they must agree."""
    if preprocessor.get("do_flip_channel_order"):
        raise ValueError(f"its {PREPROCESSOR_FILE} sets do_flip_channel_order, which is not supported")
    if not preprocessor.get("do_normalize", True):
        preprocessor = {**preprocessor, "image_mean": 0.0, "image_std": 1.0}
    settings = {"rescale_factor": preprocessor.get("rescale_factor") if preprocessor.get("do_rescale", True) else 1.0}
    for key in ("mean", "std"):
        sources = {
            f"pretrained_cfg.{key}": (config.get("pretrained_cfg") or {}).get(key),
            key: config.get(key),
            f"image_{key}": preprocessor.get(f"image_{key}"),
        }
        values = {source: value for source, value in sources.items() if value is not None}
        settings[key] = next(iter(values.values()), None)
        if not all(np.allclose(*pair) for pair in pairwise(values.values())):
            raise ValueError(f"it has conflicting values {values}")
    return {key: value for key, value in settings.items() if value is not None}


def resolve_settings(
    spec: ModelSpec, pooling: Pooling, weights_path: Path, config_path: Path | None, preprocessor_path: Path | None
) -> PortSettings:
    """Return the settings with which the port of `spec` reproduces the model that saved `weights_path`."""
    config, preprocessor = read_config(config_path), read_config(preprocessor_path)
    name = config.get("architecture") or config.get("model_type") or _infer_architecture(weights_path, spec)
    try:
        architecture = _ARCHITECTURES.get(str(name).partition(".")[0])  # timm appends a tag after a dot.
        if architecture is None or architecture.port != spec.port:
            raise ValueError(f"it describes a {name!r}, but {spec.name} is a {spec.port!r}")
        overrides = _read_arguments(architecture, config, pooling) | _read_normalization(config, preprocessor)
        settings = PortSettings.model_validate({**architecture.settings, **overrides})
        if _DINOV2_WIDTH % settings.head_count:
            raise ValueError(f"num_attention_heads={settings.head_count} does not divide the width {_DINOV2_WIDTH}")
        return settings
    except ValidationError as error:
        detail = error.errors()[0]
        cause = f"{detail['loc'][0]}={detail['input']!r} is invalid ({detail['msg']})"
    except (ValueError, TypeError, AttributeError) as error:
        cause = str(error)
    raise InputError(
        f"The configuration in {config_path or preprocessor_path or weights_path} cannot be applied to {spec.name}: "
        f"{cause}. If it does not describe these weights, name the right file in the backbone's `config` option."
    )
