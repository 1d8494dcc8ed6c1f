"""A model of sentence-transformers or transformers as a PyTorch module from token ids to features."""

from collections.abc import Sequence
from typing import Any

import torch

from ensembler.errors import RecipeError
from ensembler.extend import TOKEN_INPUTS, Array, OnnxGraph, Pooling, TextFunction, embed_by_length
from ensembler_plugins.backbones.hub import torch_runtime
from ensembler_plugins.backbones.hub.model_directory import UNSET_MAX_LENGTH, ModelDirectory
from ensembler_plugins.backbones.hub.pretrained_models import load_transformers_model, pool_tokens, silence_transformers

_DEFAULT_MAX_LENGTH = 512
"""For a model that declares no limit."""


class TextModel(torch.nn.Module):
    """The tokenization and the export that both libraries share."""

    tokenizer: Any
    prompt: str
    max_length: int
    has_fixed_length = False

    def embed_tokens(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        raise NotImplementedError

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        token_type_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        inputs = zip(TOKEN_INPUTS, (input_ids, attention_mask, token_type_ids), strict=True)
        return self.embed_tokens({name: values for name, values in inputs if values is not None})

    def _tokenize_texts(self, texts: Sequence[str]) -> dict[str, Array]:
        encodings = self.tokenizer(
            [self.prompt + text for text in texts],
            padding="max_length" if self.has_fixed_length else True,
            truncation=True,
            max_length=self.max_length,
            return_tensors="np",
        )
        return {name: encodings[name].astype("int64") for name in TOKEN_INPUTS if name in encodings}

    def embed_batch(self, texts: list[str], device: torch.device) -> Array:
        return torch_runtime.run_module(self, self._tokenize_texts(texts), device)

    def make_function(self, device: torch.device) -> TextFunction:
        self.to(device)

        def embed_texts(texts: Sequence[str]) -> Array:
            token_ids = self.tokenizer(list(texts), truncation=True, max_length=self.max_length)["input_ids"]
            return embed_by_length(lambda batch: self.embed_batch(batch, device), texts, list(map(len, token_ids)))

        return embed_texts

    def export_graph(self) -> OnnxGraph:
        # This call also stores its truncation and padding in `backend_tokenizer`.
        inputs = self._tokenize_texts(["One", "A few more words", "Two words"])
        dynamic_axes = ("batch",) if self.has_fixed_length else ("batch", "tokens")
        model = torch_runtime.export_module(self, inputs, dynamic_axes)
        return OnnxGraph(model, self.tokenizer.backend_tokenizer.to_str(), self.prompt)


def _limit_length(directory: ModelDirectory, max_length: int | None, model_limit: int) -> int:
    if max_length and max_length > model_limit:
        raise RecipeError(f"max_length is {max_length}, but {directory.source} takes at most {model_limit} tokens.")
    return max_length or model_limit


class SentenceModel(TextModel):
    """A sentence-transformers model, with its own pooling, projection, normalization and default prompt."""

    def __init__(self, directory: ModelDirectory, prompt: str | None, max_length: int | None) -> None:
        from sentence_transformers import SentenceTransformer

        super().__init__()
        with silence_transformers():
            self.model: Any = SentenceTransformer(
                str(directory.path), device="cpu", trust_remote_code=directory.trust
            ).float()
        self.tokenizer = self.model.tokenizer
        self.prompt = (self.model.prompts.get(self.model.default_prompt_name) or "") if prompt is None else prompt
        if max_length:
            config = directory.read_config()
            limit = config.get("max_position_embeddings", max_length)
            self.model.max_seq_length = _limit_length(directory, max_length, limit)
        self.max_length = self.model.max_seq_length
        self.eval()

    def embed_tokens(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(inputs)["sentence_embedding"]

    def make_function(self, device: torch.device) -> TextFunction:
        self.to(device)
        return lambda texts: self.model.encode(list(texts), prompt=self.prompt, show_progress_bar=False)


class TransformersModel(TextModel):
    """The mean of a transformers model's tokens or, for a model with two towers, its projected text embedding."""

    def __init__(
        self, directory: ModelDirectory, prompt: str | None, max_length: int | None, pooling: Pooling | None
    ) -> None:
        from transformers import AutoTokenizer

        super().__init__()
        model, _ = load_transformers_model(directory)
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.pooling, self.prompt = pooling, prompt or ""
        self.tokenizer = AutoTokenizer.from_pretrained(
            directory.path, trust_remote_code=directory.trust, padding_side="right"
        )
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.has_towers = hasattr(model, "get_text_features")
        self.has_fixed_length = self.has_towers  # SigLIP pools the last position, even if it is padding.
        position_count = getattr(model.config.get_text_config(), "max_position_embeddings", UNSET_MAX_LENGTH)
        limit = min(self.tokenizer.model_max_length, position_count)
        default_length = _DEFAULT_MAX_LENGTH if limit >= UNSET_MAX_LENGTH else None
        self.max_length = _limit_length(directory, max_length or default_length, limit)
        self.eval()

    def embed_tokens(self, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        output = self.model.get_text_features(**inputs) if self.has_towers else self.model(**inputs)
        if self.has_towers and not self.pooling:
            return output.pooler_output
        return pool_tokens(output.last_hidden_state, self.pooling or "avg", inputs.get("attention_mask"))
