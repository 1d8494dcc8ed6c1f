"""Runs and exports PyTorch modules."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from ensembler.extend import Array, get_requested_gpu_index

R = TypeVar("R")

_ONNX_OPSET = 18
_torch_thread = ThreadPoolExecutor(1, "ensembler-torch")
"""PyTorch starts a thread pool for each thread that calls it, so all calls share one thread and its pool."""


def run_on_torch_thread(function: Callable[[], R]) -> R:
    return _torch_thread.submit(function).result()


def select_device() -> torch.device:
    """Return the run's GPU if PyTorch has one, and otherwise the CPU."""
    gpu_index = get_requested_gpu_index()
    return torch.device(f"cuda:{gpu_index}" if gpu_index is not None and torch.cuda.is_available() else "cpu")


def run_module(module: torch.nn.Module, inputs: Mapping[str, Array], device: torch.device) -> Array:
    # By default, cuDNN convolves in TF32, which keeps only three decimal digits.
    with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return module(**{name: torch.tensor(values, device=device) for name, values in inputs.items()}).cpu().numpy()


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter warns about its own internals. The caller checks the graph's output instead."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def export_module(module: torch.nn.Module, inputs: Mapping[str, Array], dynamic_axes: tuple[str, ...]) -> bytes:
    """Return `module` as ONNX. `dynamic_axes` names the leading axes of every input, whose sizes must exceed 1."""
    with _silence_exporter():
        program: Any = torch.onnx.export(
            module,
            kwargs={name: torch.tensor(values) for name, values in inputs.items()},
            input_names=list(inputs),
            output_names=["features"],
            dynamic_shapes={name: dict(enumerate(dynamic_axes)) for name in inputs},
            opset_version=_ONNX_OPSET,
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, with this machine's paths.
    return model.SerializeToString()
