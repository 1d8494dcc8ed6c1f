import os
import subprocess
import sys

import numpy as np

from ensembler.vision.networks.keras_backend import keras
from zoo_samples import get_single_embedding, run_embed, write_class_directories

SCRIPT = """
import os, jax, ensembler
before = dict(jax.config.values), dict(os.environ)
print(ensembler.embed("pets", backbones="custom.keras")["custom_8x8"].sum(axis=1).round().tolist())
changed = [key for key, value in before[0].items() if jax.config.values[key] != value]
print(changed, os.environ.get("KERAS_BACKEND") == before[1].get("KERAS_BACKEND"))
"""


def test_embed_on_other_backend_matches_features_and_preserves_settings():
    write_class_directories()
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.GlobalMaxPooling2D()]).save("custom.keras")
    expected = get_single_embedding(run_embed("pets", backbones="custom.keras")).sum(axis=1).tolist()
    environment = {key: value for key, value in os.environ.items() if key != "KERAS_BACKEND"} | {
        "ENSEMBLER_CACHE_GB": "0"
    }
    processes = [
        subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment | overrides, stdout=subprocess.PIPE, text=True)
        for overrides in ({}, {"KERAS_BACKEND": "numpy"})
    ]
    assert [process.communicate()[0] for process in processes] == [f"{expected}\n[] True\n"] * 2


def test_embed_is_isolated_from_host_mixed_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        features = get_single_embedding(run_embed(write_class_directories(), views={"brightness": 0.999}))
        assert keras.config.dtype_policy().name == "mixed_bfloat16"
    finally:
        keras.config.set_dtype_policy("float32")
    np.testing.assert_allclose(features, get_single_embedding(run_embed("pets")) * 0.999, rtol=1e-6)
