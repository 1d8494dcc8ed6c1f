"""Checkpoints: safetensors files of the trained weights, keyed by their index in `model.weights`."""

import os
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ensembler.data.pool import Array
from ensembler.errors import InputError, OutputError, RecipeError


@dataclass(frozen=True)
class Checkpoint:
    fold: int
    file: Path
    digest: str

    def load_trained_weights(self, variables: Sequence[Any], name: str) -> list[tuple[Any, Array]]:
        if (arrays := read_checkpoint(self.file)) is None:
            raise InputError(f"{self.file} is missing or damaged.")
        arrays_by_index = {int(index): array for index, array in arrays.items()}
        check_shapes({index: array.shape for index, array in arrays_by_index.items()}, variables, name)
        return [(variables[index], array) for index, array in arrays_by_index.items()]

    def load_all_weights(self, variables: Sequence[Any], name: str) -> list[Array]:
        """Return a value for each variable: the checkpoint's if it was trained, or else its current one."""
        trained = {id(variable): value for variable, value in self.load_trained_weights(variables, name)}
        return [trained.get(id(variable), variable.numpy()) for variable in variables]


def check_shapes(trained_shapes: Mapping[int, tuple[int, ...]], variables: Sequence[Any], name: str) -> None:
    if any(
        index >= len(variables) or tuple(variables[index].shape) != shape for index, shape in trained_shapes.items()
    ):
        raise RecipeError(
            f"{name} has weights whose shapes differ from those at its training size. Restrict this backbone's views "
            "to the training size."
        )


def is_valid_checkpoint(file: Path) -> bool:
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(file, "np"):
        return True
    return False


def read_checkpoint(file: Path, *keys: str) -> dict[str, Array] | None:
    """Return the arrays named by `keys` (all by default), or None if the file is missing or corrupt."""
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(file, "np") as reader:
        return {key: reader.get_tensor(key) for key in keys or reader.keys()}
    return None


def write_checkpoint(file: Path, arrays: Mapping[str, Any]) -> None:
    """Write atomically, so that a killed process leaves the previous checkpoint intact."""
    temporary_path = file.with_suffix(f".{secrets.token_hex(4)}-part")
    try:
        safetensors.numpy.save_file(
            {key: np.asarray(array, order="C") for key, array in arrays.items()}, temporary_path
        )
        with temporary_path.open("r+b") as handle:
            os.fsync(handle.fileno())
        temporary_path.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        raise OutputError(
            f"{file} cannot be written ({getattr(error, 'strerror', None) or error}). Finished folds and epochs are "
            "cached: free some disk space and run again."
        ) from error
    finally:
        temporary_path.unlink(missing_ok=True)
