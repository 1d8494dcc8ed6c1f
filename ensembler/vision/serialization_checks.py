"""Checks that the networks of an image ensemble can be loaded again from a saved run."""

from collections.abc import Sequence

from ensembler.data.component import is_built_in
from ensembler.errors import InputError
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.encoder import Encoder


def find_network_error(members: Sequence[ImageCandidate]) -> str | None:
    """Rebuild from Keras's JSON each network that a plugin or the user made, since it may have custom layers."""
    for member in {member.network_key: member for member in members}.values():
        if isinstance(member.backbone, Encoder):
            continue
        if is_built_in(member.backbone) and getattr(member.backbone, "model", None) is None:
            continue
        from ensembler.vision.networks import serialization
        from ensembler.vision.networks.builder import build_network

        model = build_network(member.backbone, *member.size, member.output)
        try:
            serialization.deserialize_model(
                serialization.serialize_architecture(model), model.get_weights(), f"the backbone of {member.name}"
            )
        except InputError as error:
            return (
                f"{error} Replace each Lambda with a layer class that has `get_config`, "
                "and register it with `keras.saving.register_keras_serializable`"
            )
    return None
