"""A meta-model that is any `Head`, fitted on the members' predictions and averaged with their blend."""

from base64 import b64decode, b64encode
from functools import cached_property
from io import BytesIO
from typing import Any, Literal

import numpy as np
from pydantic import Field, PrivateAttr

from ensembler.data.options import Options
from ensembler.data.pool import Array, Task
from ensembler.errors import PluginError
from ensembler.probing.probe import Head, HeadParameters, validate_head_output
from ensembler.stacking.correction import InputScaling
from ensembler.stacking.links import to_columns


def to_head_features(inputs: Any, xp: Any = np) -> Any:
    """Convert inputs `(columns, inputs, rows)` to the matrix `(rows, columns * inputs)` that a head reads."""
    return xp.reshape(xp.transpose(inputs, (2, 0, 1)), (-1, inputs.shape[0] * inputs.shape[1]))


def predict_with_head(head: Head, parameters: HeadParameters, features: Array, task: Task) -> Array:
    """Return the head's predictions as `(columns, rows)`."""
    output = head.predict(parameters, features.astype(np.float32), task)
    return to_columns(validate_head_output(head, output, task, len(features)))


def encode_parameters(head: Head, parameters: HeadParameters) -> str:
    try:
        arrays: dict[str, Any] = parameters
        np.savez_compressed(buffer := BytesIO(), allow_pickle=False, **arrays)
    except ValueError as error:
        raise PluginError(f"The head {head.name!r} must return its parameters as plain arrays: {error}") from error
    return b64encode(buffer.getvalue()).decode()


class HeadStacker(Options):
    """Predicts `(1 - weight) * blend + weight * head(inputs)`."""

    kind: Literal["head"] = "head"
    inputs: InputScaling
    task: Task
    head: dict[str, Any]
    """The head's name and options."""
    parameters: str
    """The head's parameters, as an `.npz` file in Base64."""
    weight: float = Field(gt=0, le=1)
    _component: Head | None = PrivateAttr(None)

    def bind_head(self, head: Head) -> None:
        """Set the component that `head` describes, which only a registry can create."""
        self._component = head

    def get_head(self) -> Head:
        assert self._component, "`bind_head` was not called"
        return self._component

    @cached_property
    def head_parameters(self) -> HeadParameters:
        return dict(np.load(BytesIO(b64decode(self.parameters)), allow_pickle=False))

    def predict(self, blend: Array, candidates: Array) -> Array:
        """See `CorrectionStacker.predict`."""
        features = to_head_features(self.inputs.compute_inputs(blend, candidates))
        return self.average_with_blend(
            blend, predict_with_head(self.get_head(), self.head_parameters, features, self.task)
        )

    def average_with_blend(self, blend: Any, head_outputs: Any) -> Any:
        return (1 - self.weight) * blend + self.weight * head_outputs
