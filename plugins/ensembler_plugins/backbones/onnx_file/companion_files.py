"""Reads the preprocessing of an ONNX model from the files that transformers saves beside it."""

from pathlib import Path

import numpy as np

from ensembler.errors import InputError, RecipeError
from ensembler.extend import ResizeSpec, summarize_error
from ensembler_plugins.backbones.hub.model_directory import UNSET_MAX_LENGTH, read_json_file
from ensembler_plugins.backbones.image_preprocessing import ColorTransform, parse_processor_resize

_UNSUPPORTED_PROCESSOR_KEYS = ("do_flip_channel_order", "do_pad", "include_top", "rescale_offset")


def find_companion_file(model_path: Path, name: str) -> Path | None:
    """Look beside the model and, if that directory is named `onnx` as on Hugging Face, in its parent."""
    directories = model_path.parents[: 2 if model_path.parent.name == "onnx" else 1]
    return next((directory / name for directory in directories if (directory / name).is_file()), None)


def read_processor_config(path: Path) -> tuple[ResizeSpec, ColorTransform]:
    config, hint = read_json_file(path, {}), "Set the backbone's option `preprocess`, or `mean` and `std`."
    if key := next((key for key in _UNSUPPORTED_PROCESSOR_KEYS if config.get(key)), None):
        raise RecipeError(f"{path} sets {key}, which is not supported. {hint}")
    try:
        scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
        mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize", True) else (0, 1)
        colors = ColorTransform.from_statistics(np.divide(mean, scale), np.divide(std, scale))
        return parse_processor_resize(config), colors
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise RecipeError(f"{path} does not determine the preprocessing ({error!r}). {hint}") from None


def load_tokenizer(path: Path, max_length: int | None, fixed_length: int | None, has_attention_mask: bool) -> str:
    """Return the content of a tokenizer.json, with the truncation and padding that the graph needs."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises the base class.
        raise InputError(f"{path} cannot be read as a tokenizer: {summarize_error(error)}.") from None
    config = read_json_file(path.with_name("tokenizer_config.json"), {})
    limits = (max_length, fixed_length, config.get("model_max_length"), (tokenizer.truncation or {}).get("max_length"))
    if (length := next((limit for limit in limits if limit and limit < UNSET_MAX_LENGTH), None)) is None:
        raise RecipeError(f"{path} sets no limit on the number of tokens. Set the backbone's option `max_length`.")
    if fixed_length and length > fixed_length:
        raise RecipeError(f"max_length is {length}, but the ONNX model takes exactly {fixed_length} tokens.")
    tokenizer.enable_truncation(length)
    pad_id = (tokenizer.padding or {}).get("pad_id")
    if pad_id is None and isinstance(pad_token := config.get("pad_token"), str):
        pad_id = tokenizer.token_to_id(pad_token)
    # Without a mask, padding affects the features, so its length must not depend on the other texts of a batch.
    tokenizer.enable_padding(pad_id=pad_id or 0, length=fixed_length or (None if has_attention_mask else length))
    return tokenizer.to_str()
