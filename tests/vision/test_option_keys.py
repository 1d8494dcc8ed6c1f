import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from pydantic import BaseModel

import ensembler
from ensembler.utils import hashing
from ensembler.vision.networks.keras_backend import keras
from ensembler_plugins.views.transforms import Flip
from zoo_samples import (
    Pixels,
    get_single_embedding,
    make_training_recipe,
    write_class_directories,
    write_training_images,
)


class NestedOptions(BaseModel):
    path: ensembler.Location


@dataclass
class NestedRecord:
    path: ensembler.Location


class FileBackbone(Pixels):
    name = "file_backbone"

    path: ensembler.Location | None = None
    paths: tuple[ensembler.Location, ...] = ()
    named_paths: dict[str, list[ensembler.Location]] | None = None
    nested: NestedOptions | None = None
    record: NestedRecord | None = None
    plain_path: Path | None = None
    text: str = ""

    def build(self, height, width):
        images = keras.Input((height, width, 3))
        scaled = keras.layers.Rescaling(float(Path(self.path).read_text()))(images)
        return keras.Model(images, keras.layers.Flatten()(scaled))


class CustomFingerprintBackbone(FileBackbone):
    def weights_fingerprint(self):
        return "constant"


class FileView(ensembler.View):
    name = "scale_file"
    value: ensembler.Location | None = None

    def apply(self, images):
        return images * float(Path(self.value).read_text())


class FilePlugin:
    @ensembler.hookimpl
    def ensembler_backbones(self):
        return [FileBackbone, Pixels]

    @ensembler.hookimpl
    def ensembler_views(self):
        return [FileView]


@pytest.fixture
def registry():
    installed = ensembler.Registry.installed()
    installed.add(FilePlugin(), "files")
    return installed


@pytest.fixture(autouse=True)
def scale_file(tmp_path):
    path = tmp_path / "assets" / "inner" / "scale.txt"
    path.parent.mkdir(parents=True)
    path.write_text("1")
    return path


@pytest.mark.parametrize("backbone_type", [FileBackbone, CustomFingerprintBackbone])
@pytest.mark.parametrize(
    "options",
    [
        {"path": "assets"},
        {"path": "assets/**/*.txt"},
        {"paths": ["missing", "assets/inner/scale.txt"]},
        {"named_paths": {"a": ["assets/inner"]}},
        {"nested": {"path": "assets"}},
        {"record": {"path": "assets"}},
        {"plain_path": "assets"},
        {"text": "assets/inner/scale.txt"},
    ],
    ids=str,
)
def test_fingerprint_changes_with_file_content(options, backbone_type, scale_file):
    backbone = backbone_type(**options)
    before = backbone.fingerprint()
    scale_file.write_text("2")
    assert backbone.fingerprint() != before


def test_fingerprint_survives_moved_directory():
    before = FileBackbone(path="assets").fingerprint()
    assert FileBackbone(path=shutil.move("assets", "moved")).fingerprint() == before


@pytest.mark.parametrize(
    "options",
    [
        {"backbones": {"use": "file_backbone", "path": "assets/inner/scale.txt"}},
        {"backbones": "pixels", "views": {"scale_file": "assets/inner/scale.txt"}},
    ],
)
def test_embed_recomputes_after_file_change(options, scale_file, registry):
    before = get_single_embedding(ensembler.embed(write_class_directories(), registry=registry, **options))
    scale_file.write_text("0.5")
    np.testing.assert_array_equal(
        get_single_embedding(ensembler.embed("pets", registry=registry, **options)), before / 2
    )


def test_run_retrains_after_file_change(scale_file, registry):
    write_training_images(count=18)
    recipe = make_training_recipe({"epochs": 1}, backbones={"use": "file_backbone", "path": str(scale_file)}, holdout=0)
    ensembler.run(recipe, registry=registry)
    scale_file.write_text("-1")
    events = []
    ensembler.run(recipe, registry=registry, progress=events.append)
    assert "in 3 of 3 folds" in "".join(event.plan or "" for event in events)


def test_fingerprint_ignores_builtin_class_name():
    renamed_type = type("Renamed", (Flip,), {"__module__": Flip.__module__})
    assert renamed_type(value=True).fingerprint() == Flip(value=True).fingerprint()


def test_hash_json_rejects_object_without_json_form():
    with pytest.raises(TypeError):
        hashing.hash_json(NestedRecord("a"))
