"""Loads a transformers model, and pools the output of a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ensembler.errors import InputError
from ensembler.extend import Pooling
from ensembler_plugins.backbones.hub.model_directory import ModelDirectory


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide progress bars, and the report of unused weights, such as a classifier's."""
    from transformers.utils import logging

    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.ERROR)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()


def load_transformers_model(directory: ModelDirectory) -> tuple[Any, bool]:
    """Return the model without its task head, and whether its `pooler_output` is a pretrained embedding."""
    from transformers import AutoModel

    with silence_transformers():
        model, report = AutoModel.from_pretrained(
            directory.path,
            dtype=torch.float32,
            trust_remote_code=directory.trust,
            use_safetensors=None if directory.trust else True,
            output_loading_info=True,
        )
    missing_keys = sorted(key for key in report["missing_keys"] if "mask_token" not in key)
    if untrained_keys := [key for key in missing_keys if not key.startswith("pooler.")]:
        raise InputError(
            f"{directory.source} has no weights for {untrained_keys[0]} of {type(model).__name__}, so its features "
            "would be random."
        )
    if hasattr(model.config, "mask_ratio"):  # A masked autoencoder otherwise drops random patches.
        model.config.mask_ratio = 0.0
    # A dense pooler belongs to a pretraining task, and some checkpoints store one that was never trained.
    pooler = getattr(model, "pooler", None) or torch.nn.Identity()
    has_dense_pooler = any(isinstance(layer, torch.nn.Linear) for layer in pooler.modules())
    return model.eval(), not (missing_keys or has_dense_pooler)


def pool_tokens(tokens: torch.Tensor, pooling: Pooling, mask: torch.Tensor | None = None) -> torch.Tensor:
    """Reduce `(batch, tokens, features)` to `(batch, features)`. `mask` `(batch, tokens)` is 0 at padding."""
    if pooling == "cls":
        return tokens[:, 0]
    weights = torch.ones_like(tokens[..., :1]) if mask is None else mask[..., None].to(tokens.dtype)
    if pooling == "max":
        return tokens.masked_fill(weights == 0, torch.finfo(tokens.dtype).min).amax(1)
    return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1)
