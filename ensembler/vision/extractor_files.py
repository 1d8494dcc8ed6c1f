"""Saves the backbones and views of an ensemble's members as files of a run, and loads them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Literal

import numpy as np
import safetensors.numpy
from pydantic import Field, ValidationError

from ensembler.data.options import Options
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.dataset import FileWriter, copy_file
from ensembler.utils import hashing
from ensembler.vision.base import Backbone, Model, ResizeSpec, View
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.encoder import Encoder
from ensembler.vision.encoder_files import load_encoder, serialize_encoder
from ensembler.vision.networks.checkpoints import Checkpoint
from ensembler.vision.pixel_format import FORMAT_1_PIXEL_FORMAT, PixelFormat

EXTRACTOR_RECORD_FILE = "extractor.json"
EXTRACTOR_WEIGHTS_FILE = "extractor.safetensors"


class _NetworkRecord(Options):
    architecture: str
    """The Keras model's JSON, including preprocessing and pooling."""
    weights: tuple[str, ...]
    """Keys in the weights file. They are content digests, so all sizes of a backbone share one copy."""
    folds: tuple[Annotated[str, Field(pattern="^[0-9a-f]+$")], ...] = ()
    """The digest of each fold's checkpoint, which is also its file name. Empty unless the network is trained."""


class _EncoderFileRecord(Options):
    encoder_digest: str
    """The digest of the encoder's archive."""


class _MemberRecord(Options):
    name: str
    network: Annotated[int, Field(ge=0)]
    frame: ResizeSpec
    changes: tuple[View, ...]


class _ExtractorRecord(Options):
    format: Literal[1, 2] = 1
    pixel_format: PixelFormat = FORMAT_1_PIXEL_FORMAT
    members: tuple[_MemberRecord, ...]
    weights_digest: str
    networks: tuple[_NetworkRecord | _EncoderFileRecord, ...]


class _SavedBackbone(Backbone):
    name = "saved"

    network: _NetworkRecord
    file: Path
    digest: str

    def build(self, height: int, width: int) -> Model:
        from ensembler.vision.networks.serialization import deserialize_model

        with safetensors.safe_open(self.file, "np") as file:
            arrays = [file.get_tensor(key) for key in self.network.weights]
        return deserialize_model(self.network.architecture, arrays, str(self.file.with_name(EXTRACTOR_RECORD_FILE)))

    def fingerprint(self) -> str:
        return hashing.hash_json(self.digest, self.network.architecture, self.network.weights)


def _format_checkpoint_path(digest: str) -> str:
    return f"models/{digest}.safetensors"


def _format_encoder_path(network_index: int) -> str:
    return f"encoders/{network_index}.zip"


def _list_networks(members: Sequence[ImageCandidate]) -> list[ImageCandidate]:
    """Return one member for each distinct network."""
    return list({member.network_key: member for member in members}.values())


def get_file_writers(members: Sequence[ImageCandidate], pixel_format: PixelFormat) -> dict[str, FileWriter]:
    """Return a writer for each file that `load_members` reads. Networks are built only when a writer runs."""
    contents: dict[str, bytes] = {}

    def write_file(name: str, file: IO[bytes]) -> None:
        if name not in contents:
            contents.update(_serialize_members(members, pixel_format))
        file.write(contents.pop(name))

    encoder_paths = [
        _format_encoder_path(index)
        for index, member in enumerate(_list_networks(members))
        if isinstance(member.backbone, Encoder)
    ]
    names = (EXTRACTOR_RECORD_FILE, EXTRACTOR_WEIGHTS_FILE, *encoder_paths)
    checkpoint_writers = {
        _format_checkpoint_path(checkpoint.digest): partial(copy_file, checkpoint.file)
        for member in members
        for checkpoint in member.checkpoints
    }
    return {**{name: partial(write_file, name) for name in names}, **checkpoint_writers}


def _serialize_keras_network(member: ImageCandidate, arrays: dict[str, Array]) -> _NetworkRecord:
    """Return the network's record, and add its weights to `arrays`."""
    from ensembler.vision.networks.builder import build_network
    from ensembler.vision.networks.serialization import serialize_architecture

    model = build_network(member.backbone, *member.size, member.output)
    keys = {id(weight): hashing.hash_array(np.asarray(weight)) for weight in model.weights}
    arrays |= {key: np.array(weight) for weight in model.weights if (key := keys[id(weight)]) not in arrays}
    folds = tuple(checkpoint.digest for checkpoint in member.checkpoints)
    return _NetworkRecord(architecture=serialize_architecture(model), weights=tuple(keys.values()), folds=folds)


def _serialize_members(members: Sequence[ImageCandidate], pixel_format: PixelFormat) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    arrays: dict[str, Array] = {}
    networks: list[_NetworkRecord | _EncoderFileRecord] = []
    network_indices = {}
    for index, member in enumerate(_list_networks(members)):
        network_indices[member.network_key] = index
        if isinstance(member.backbone, Encoder):
            files[_format_encoder_path(index)] = archive = serialize_encoder(member.backbone, member.size)
            networks.append(_EncoderFileRecord(encoder_digest=hashing.hash_bytes(archive)))
        else:
            networks.append(_serialize_keras_network(member, arrays))
    files[EXTRACTOR_WEIGHTS_FILE] = safetensors.numpy.save(arrays)
    member_records = tuple(
        _MemberRecord(
            name=member.name, network=network_indices[member.network_key], frame=member.frame, changes=member.changes
        )
        for member in members
    )
    record = _ExtractorRecord(
        format=2,
        pixel_format=pixel_format,
        members=member_records,
        weights_digest=hashing.hash_bytes(files[EXTRACTOR_WEIGHTS_FILE]),
        networks=tuple(networks),
    )
    return files | {EXTRACTOR_RECORD_FILE: record.model_dump_json(indent=1).encode()}


def _read_record(path: Path, registry: object) -> _ExtractorRecord:
    try:
        record = _ExtractorRecord.model_validate_json(path.read_bytes(), context={"registry": registry})
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except ValidationError as error:
        raise InputError(f"{path} cannot be used: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    if any(member.network >= len(record.networks) for member in record.members):
        raise InputError(f"{path} cannot be used: a member's network index is out of range.")
    return record


def load_members(directory: Path, registry: object, trust: bool) -> tuple[list[ImageCandidate], PixelFormat]:
    """Return the members that are saved in `directory`, and their pixel format, after verifying each file."""
    directory = directory.absolute()
    record = _read_record(directory / EXTRACTOR_RECORD_FILE, registry)
    hashing.verify_saved_file(directory / EXTRACTOR_WEIGHTS_FILE, record.weights_digest, EXTRACTOR_RECORD_FILE)

    def load_network(index: int) -> tuple[Backbone, tuple[Checkpoint, ...]]:
        if isinstance(network := record.networks[index], _EncoderFileRecord):
            return load_encoder(directory / _format_encoder_path(index), network.encoder_digest, registry, trust), ()
        checkpoints = tuple(
            Checkpoint(fold, directory / _format_checkpoint_path(digest), digest)
            for fold, digest in enumerate(network.folds)
        )
        for checkpoint in checkpoints:
            hashing.verify_saved_file(checkpoint.file, checkpoint.digest, EXTRACTOR_RECORD_FILE)
        weights_path = directory / EXTRACTOR_WEIGHTS_FILE
        return _SavedBackbone(network=network, file=weights_path, digest=record.weights_digest), checkpoints

    networks = [load_network(index) for index in range(len(record.networks))]
    members = []
    for member in record.members:
        backbone, checkpoints = networks[member.network]
        members.append(ImageCandidate(member.name, backbone, member.frame, member.changes, checkpoints=checkpoints))
    return members, record.pixel_format
