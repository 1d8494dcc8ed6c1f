"""Helpers for tests of encoders. Importing this module loads neither Keras nor PyTorch."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

import ensembler
from ensembler.extend import BackboneList
from ensembler.utils.hashing import hash_bytes
from ensembler.vision.encoder_files import load_encoder, serialize_encoder

TEXTS = ["a b", "", "c a b c a b c a b c a b c a b c a b c", "b unknown"]
VOCABULARY = {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "a": 3, "b": 4, "c": 5, "[SEP]": 6}

get_registry = cache(ensembler.Registry.installed)


def load_backbone(value):
    return TypeAdapter(BackboneList).validate_python(value, context={"registry": get_registry()})[0]


def write_images(directory="images", sizes=((37, 50), (61, 32), (40, 40))):
    """Write a noise image of each size, in two classes that differ in brightness, and return them in row order."""
    images = []
    for index, size in enumerate(sizes):
        is_bright = 2 * index >= len(sizes)
        images.append(
            Image.fromarray(np.random.default_rng(index).integers(0, 128 + 128 * is_bright, (*size, 3), "u1"))
        )
        path = Path(directory, "light" if is_bright else "dark", f"{index:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        images[-1].save(path)
    return images


def embed_images(backbone, **options):
    Path("images").mkdir(exist_ok=True)
    (features,) = ensembler.embed("images", backbones=backbone, registry=get_registry(), **options).values()
    return np.array(features)


def run_on_images(backbone, registry=None, **options):
    write_images(sizes=[(12, 17)] * 20)
    candidates = {"use": "images", "path": "images", "backbones": backbone, "views": {"size": 8}}
    recipe = {"candidates": candidates, "metric": "log_loss"}
    return ensembler.run(recipe, registry=registry or get_registry(), **options)


def save_and_load(encoder, size=None, trust=False, registry=None):
    Path("encoder.zip").write_bytes(archive := serialize_encoder(encoder, size))
    return load_encoder(Path("encoder.zip"), hash_bytes(archive), registry or get_registry(), trust)


def make_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel(VOCABULARY, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 2), ("[SEP]", 6)])
    return tokenizer
