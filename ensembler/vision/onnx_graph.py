"""Runs an encoder's ONNX graph. ONNX Runtime and `tokenizers` are imported on first use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.runtime.device import get_requested_gpu_index
from ensembler.runtime.threads import count_cpus
from ensembler.utils.extras import import_extra
from ensembler.utils.messages import summarize_error

ImageFunction: TypeAlias = Callable[[Array], Array]
"""From float32 RGB `(batch, height, width, 3)` in 0-255 to features `(batch, features)`."""
TextFunction: TypeAlias = Callable[[Sequence[str]], Array]
"""From a list of strings to features `(batch, features)`."""

TOKEN_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
"""The inputs that a text graph may have, and the attribute of a `tokenizers.Encoding` that fills each."""
_MAX_TOKENS_PER_BATCH = 2048
_CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_LOG_LEVEL = 4
"""ONNX Runtime would otherwise print each error that it also raises."""


@dataclass(frozen=True)
class OnnxGraph:
    """An encoder as a self-contained ONNX model, whose one output is float32 `(batch, features)`.

    Attributes:
        model: The serialized model. For images, its input is float32 RGB `(batch, height, width, 3)` in 0-255. For
            text, its inputs are int64 `(batch, tokens)`, named `input_ids`, `attention_mask` and optionally
            `token_type_ids`. If the batch dimension is fixed, batches are split and padded to fit it.
        tokenizer: For text, the content of a `tokenizer.json` that sets truncation and padding.
        prompt: For text, a prefix of every string.
    """

    model: bytes = field(repr=False)
    tokenizer: str | None = field(default=None, repr=False)
    prompt: str = ""

    def load_image_function(self) -> ImageFunction:
        """Create a session on the run's device, and return a thread-safe function that runs it."""
        session = _create_session(self.model)
        input_name = session.get_inputs()[0].name
        return lambda images: _run_session(session, {input_name: np.asarray(images, np.float32)})

    def load_text_function(self) -> TextFunction:
        """Create a session on the run's device, and return a thread-safe function that tokenizes and runs it."""
        session = _create_session(self.model)
        tokenizer = import_extra("tokenizers", "onnx", "An ONNX text encoder").Tokenizer.from_str(self.tokenizer)
        input_names = [graph_input.name for graph_input in session.get_inputs()]

        def embed_batch(texts: list[str]) -> Array:
            encodings = tokenizer.encode_batch(texts)
            inputs = {
                name: np.array([getattr(encoding, TOKEN_INPUTS[name]) for encoding in encodings], np.int64)
                for name in input_names
            }
            return _run_session(session, inputs)

        def embed_texts(texts: Sequence[str]) -> Array:
            texts = [self.prompt + text for text in texts]
            return embed_by_length(embed_batch, texts, [len(tokenizer.encode(text)) for text in texts])

        return embed_texts


def embed_by_length(embed_batch: Callable[[list[str]], Array], texts: Sequence[str], lengths: Sequence[int]) -> Array:
    """Embed `texts` in batches of similar token counts (`lengths`), which bounds both padding and memory."""
    order = np.argsort(lengths, kind="stable")[::-1]
    batches, start = [], 0
    while start < len(order):
        stop = start + max(1, _MAX_TOKENS_PER_BATCH // max(1, lengths[order[start]]))
        batches.append(embed_batch([texts[index] for index in order[start:stop]]))
        start = stop
    return np.concatenate(batches)[np.argsort(order)]


def _create_session(model: bytes) -> Any:
    """Concurrent calls share the session's one thread pool, whose idle threads sleep instead of spinning."""
    onnxruntime = import_extra("onnxruntime", "onnx", "An ONNX encoder")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count_cpus()
    options.log_severity_level = _FATAL_LOG_LEVEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    if (gpu_index := get_requested_gpu_index()) is not None and _CUDA_PROVIDER in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA_PROVIDER, {"device_id": gpu_index, "use_tf32": 0}))
    try:
        return onnxruntime.InferenceSession(model, options, providers)
    except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
        raise InputError(f"ONNX Runtime cannot load the encoder: {summarize_error(error)}.") from error


def _run_batch(session: Any, inputs: dict[str, Array]) -> Array:
    try:
        return session.run(None, inputs)[0]
    except Exception as error:  # ONNX Runtime's exceptions have no other common base class.
        shape = next(iter(inputs.values())).shape
        raise InputError(f"An ONNX encoder failed on an input of shape {shape}: {summarize_error(error)}.") from error


def _run_session(session: Any, inputs: dict[str, Array]) -> Array:
    batch_size = session.get_inputs()[0].shape[0]
    if not isinstance(batch_size, int):
        return _run_batch(session, inputs)
    row_count = len(next(iter(inputs.values())))
    # The last row is repeated to fill the last batch.
    batch_rows = np.minimum(np.arange(-(-row_count // batch_size) * batch_size), row_count - 1).reshape(-1, batch_size)
    outputs = [_run_batch(session, {name: values[rows] for name, values in inputs.items()}) for rows in batch_rows]
    return np.concatenate(outputs)[:row_count]
