"""The largest difference between each `hf:` or `.onnx` backbone's features and its own library's.

    python benchmarks/encoder_parity.py IMAGE_DIRECTORY [--onnx] [MODEL ...]

`--onnx` also measures the graph that a saved run holds, and the CPU time of its conversion.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from huggingface_hub import snapshot_download
from PIL import Image
from pydantic import TypeAdapter
from sentence_transformers import SentenceTransformer
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

import ensembler
from ensembler.extend import BackboneList, resize_image
from ensembler.vision.candidates import expand_candidates
from ensembler.vision.encoder_files import convert_encoder

IMAGE_MODELS = ("timm/resnet18.a1_in1k", "facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50")
TEXT_MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
IMAGE_SIZES = ((500, 333), (301, 450), (224, 224))
TEXTS = ("My card has not arrived.", "", "Où est mon remboursement de 12 € ?", "Why was I charged twice? " * 120)


def load_backbone(value):
    return TypeAdapter(BackboneList).validate_python(value, context={"registry": ensembler.Registry.installed()})[0]


def write_images(source, directory):
    paths = sorted(source.rglob("*.jpg"))[: len(IMAGE_SIZES)]
    images = [Image.open(path).convert("RGB").resize(size) for path, size in zip(paths, IMAGE_SIZES, strict=True)]
    for index, image in enumerate(images):
        image.save(directory / f"{index}.png")
    return images


def embed_with_image_library(repo, images):
    """Return the features for each of the library's resize implementations."""
    if repo.startswith("timm/"):
        model = timm.create_model(f"hf-hub:{repo}", pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return {"library": model(torch.stack(list(map(transform, images)))).numpy()}
    model, features = AutoModel.from_pretrained(repo), {}
    for name, backend in (("library", "pil"), ("torchvision backend", "torchvision")):
        output = model(**AutoImageProcessor.from_pretrained(repo, backend=backend)(images, return_tensors="pt"))
        features[name] = (output.last_hidden_state[:, 0] if "vit" in repo else output.pooler_output.flatten(1)).numpy()
    return features


def embed_with_onnx_runtime(directory):
    inputs = AutoTokenizer.from_pretrained(directory)(list(TEXTS), padding=True, truncation=True, return_tensors="np")
    tokens = onnxruntime.InferenceSession(directory / "onnx/model.onnx").run(None, dict(inputs))[0]
    mask = inputs["attention_mask"][..., None]
    return (tokens * mask).sum(1) / mask.sum(1)


def measure_model(repo, images, image_directory, converts):
    size = None
    if repo == ONNX_MODEL:
        directory = Path(snapshot_download(repo, allow_patterns=["*.json", "onnx/model.onnx"]))
        backbone = load_backbone(str(directory / "onnx/model.onnx"))
        actual, references = backbone.load_text_function()(TEXTS), {"library": embed_with_onnx_runtime(directory)}
    elif (backbone := load_backbone(f"hf:{repo}")).get_modality() == "text":
        actual = backbone.load_text_function()(TEXTS)
        references = {"library": SentenceTransformer(repo).encode(list(TEXTS))}
    else:
        (actual,) = ensembler.embed(image_directory, backbones=backbone).values()
        references, size = embed_with_image_library(repo, images), backbone.get_default_size()
    cells = [f"{name} {np.abs(actual - expected).max():.1e}" for name, expected in references.items()]
    if converts:
        start = time.process_time()
        graph = convert_encoder(backbone, size)
        cells.append(f"converted in {time.process_time() - start:.0f} s")
        if size:
            frame = expand_candidates([backbone], ())[0].frame
            saved = graph.load_image_function()(np.stack([resize_image(image, frame) for image in images]))
        else:
            saved = graph.load_text_function()(TEXTS)
        cells.append(f"saved graph {np.abs(saved - references['library']).max():.1e}")
    print(f"{repo}: {', '.join(cells)}; largest feature {np.abs(actual).max():.2g}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("models", nargs="*", default=[*IMAGE_MODELS, *TEXT_MODELS, ONNX_MODEL])
    parser.add_argument("--onnx", action="store_true")
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        images = write_images(arguments.images, Path(directory))
        for repo in arguments.models:
            measure_model(repo, images, directory, arguments.onnx)


if __name__ == "__main__":
    main()
