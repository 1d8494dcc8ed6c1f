"""The baselines of the backbone benchmarks. This runs in their environments, which need not have Ensembler.

python zoo_peers.py keras NAME WEIGHTS DIR COUNT OUT.npy     plain Keras, on the backend in KERAS_BACKEND
python zoo_peers.py torch REPO IMAGES.npz OUT.npz               timm or transformers
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

BATCH_SIZE = 16


def embed_with_keras(name: str, weights: str, directory: str, count: str, out: str) -> None:
    """An idiomatic Keras script. It prints the decoding time and the compiled model's prediction time."""
    import keras

    build = getattr(keras.applications, name)
    model = build(include_top=False, weights=weights, input_shape=(224, 224, 3), pooling="avg")
    start_time = time.perf_counter()
    paths = sorted(Path(directory).rglob("*.jpg"))[: int(count)]
    images = [keras.utils.load_img(path, target_size=(224, 224), interpolation="bilinear") for path in paths]
    x = sys.modules[build.__module__].preprocess_input(np.array(images, np.float32))
    decoding = time.perf_counter() - start_time
    model.predict(x[:BATCH_SIZE], batch_size=BATCH_SIZE, verbose=0)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    features = model.predict(x, batch_size=BATCH_SIZE, verbose=0)
    seconds, cpu = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    np.save(out, features)
    print(json.dumps({"decoding": decoding, "seconds": seconds, "cpu": cpu}))


def embed_with_torch(repo: str, images: str, out: str) -> None:
    import torch

    if repo.startswith("timm/"):
        import timm

        embed = timm.create_model(f"hf_hub:{repo}", pretrained=True, num_classes=0).eval()
    else:
        from transformers import AutoModel

        model = AutoModel.from_pretrained(repo).eval()

        def embed(x: "torch.Tensor") -> "torch.Tensor":
            return model(x).pooler_output

    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    with torch.no_grad():
        inputs = {key: (torch.tensor(x) / 255 - mean) / deviation for key, x in np.load(images).items()}
        np.savez(out, **{key: embed(x.permute(0, 3, 1, 2)).numpy() for key, x in inputs.items()})


if __name__ == "__main__":
    {"keras": embed_with_keras, "torch": embed_with_torch}[sys.argv[1]](*sys.argv[2:])
