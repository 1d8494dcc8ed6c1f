import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ensembler
from encoder_samples import (
    TEXTS,
    embed_images,
    load_backbone,
    make_tokenizer,
    run_on_images,
    save_and_load,
    write_images,
)
from ensembler.cache.directory import clear_all_caches
from ensembler.errors import RecipeError
from ensembler.testing import check_component

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("tokenizers")

TOKEN_TABLE = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)


def save_graph(text, path="model.onnx", weights=None, opset=17, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in (weights or {}).items())
    onnx.save(model, path, **options)
    return path


def save_square_graph(shape, opset=17):
    """The feature map is the square of the input. The names equal those that the backbone adds."""
    return save_graph(
        f"g (float[{shape}] images) => (float[{shape}] features) {{features = Mul(images, images)}}", opset=opset
    )


def save_text_graph(shape="N, T", table=TOKEN_TABLE, **options):
    make_tokenizer().save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps({"model_max_length": 12}))
    inputs = f"int32[{shape}] input_ids, int64[{shape}] attention_mask"
    text = f"g ({inputs}) => (float[{shape}, 4] states) {{states = Gather(table, input_ids)}}"
    return save_graph(text, weights={"table": table}, **options)


def resize_images(images):
    return np.stack([image.resize((8, 6), Image.Resampling.BILINEAR) for image in images]).astype(np.float64)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("shape", ["N, 3, 6, 8", "N, 6, 8, 3", "1, 3, 6, 8", "2, 6, 8, 3"])
def test_image_model_matches_numpy_in_each_layout(shape, opset):
    mean, std = (0.1, 0.2, 0.3), (0.5, 0.6, 0.7)
    expected = (((resize_images(write_images()) / 255 - mean) / std) ** 2).mean((1, 2))
    actual = embed_images({"use": save_square_graph(shape, opset), "mean": mean, "std": std})
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_caffe_preprocessing_reverses_channels():
    expected = ((resize_images(write_images())[..., ::-1] - (103.939, 116.779, 123.68)) ** 2).max((1, 2))
    backbone = {"use": save_square_graph("N, 3, H, W"), "preprocess": "caffe", "pooling": "max"}
    np.testing.assert_allclose(embed_images(backbone, views={"height": 6, "width": 8}), expected, rtol=1e-5)


def test_preprocessor_config_sets_crop_and_normalization():
    config = {"size": 16, "do_center_crop": True, "crop_size": 14, "resample": 3, "image_mean": 0.5, "image_std": 0.25}
    Path("preprocessor_config.json").write_text(json.dumps(config))
    images = write_images(sizes=[(32, 50)] * 2)
    pixels = np.stack([image.resize((25, 16), Image.Resampling.BICUBIC) for image in images])[:, 1:15, 5:19]
    expected = (((pixels / 255 - 0.5) / 0.25) ** 2).mean((1, 2))
    np.testing.assert_allclose(embed_images(save_square_graph("N, 3, H, W")), expected, atol=1e-4)


def test_unknown_normalization_is_rejected_for_channels_first():
    with pytest.raises(RecipeError, match="does not say how its input is normalized. Set `preprocess`"):
        embed_images(save_square_graph("N, 3, 6, 8"))


def test_unknown_normalization_warns_for_channels_last(caplog):
    load_backbone(save_square_graph("N, 6, 8, 3"))
    assert "gets RGB in 0-255" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": {"size": 9}}, "accepts only 6x8"),
        ({"output": "feature"}, "Did you mean 'features'"),
        ({"prompt": "a"}, "`prompt` does not apply"),
        ({"pooling": "cls"}, "`pooling: cls` does not apply"),
        ({"layer": "a"}, "`layer` needs a Keras backbone"),
    ],
)
def test_inapplicable_option_is_rejected(options, message):
    with pytest.raises(RecipeError, match=message):
        embed_images({"use": save_square_graph("N, 3, 6, 8"), "preprocess": "tf", **options})


def test_repeated_backbone_gives_one_candidate():
    write_images()
    path = save_square_graph("N, 3, 6, 8")
    assert embed_images([{"use": path, "mean": [0] * 3, "std": [1] * 3}] * 2).shape == (3, 3)


def test_damaged_file_is_rejected():
    Path("model.onnx").write_text("not a model")
    with pytest.raises(RecipeError, match="model.onnx cannot be read as an ONNX model"):
        embed_images("model.onnx")


@pytest.mark.parametrize("shape", ["N, T", "3, 12"])
@pytest.mark.parametrize("pooling", ["avg", "max", "cls"])
def test_text_model_matches_numpy(shape, pooling):
    tokenizer = make_tokenizer()
    tokenizer.enable_truncation(12)
    pool = {"avg": lambda x: x.mean(0), "max": lambda x: x.max(0), "cls": lambda x: x[0]}[pooling]
    expected = [pool(TOKEN_TABLE[tokenizer.encode(f"c {text}").ids]) for text in TEXTS]
    saved = save_and_load(load_backbone({"use": save_text_graph(shape), "pooling": pooling, "prompt": "c "}))
    np.testing.assert_allclose(saved.load_text_function()(TEXTS), expected, atol=1e-5)


def test_text_model_without_tokenizer_is_rejected():
    path = save_text_graph()
    Path("tokenizer.json").unlink()
    with pytest.raises(ValueError, match="has no tokenizer.json beside it"):
        load_backbone(path)


def test_fingerprint_covers_external_weights():
    backbone = load_backbone(save_text_graph(save_as_external_data=True, location="weights", size_threshold=0))
    before = backbone.fingerprint()
    Path("weights").write_bytes((TOKEN_TABLE + 1).tobytes())
    assert backbone.fingerprint() != before


def test_check_component_accepts_text_model():
    check_component(load_backbone(save_text_graph()))


def test_saved_run_predicts_without_file_caches_or_frameworks():
    result = run_on_images({"use": save_square_graph("N, 3, H, W"), "preprocess": "torch"}, out="run")
    expected, pickled = result.predict("images"), pickle.dumps(result)
    Path("model.onnx").unlink()
    clear_all_caches()
    ensembler.load("run").save("copy")
    code = (
        "import sys, numpy, ensembler; numpy.save('actual', ensembler.load('copy').predict('images'));"
        "assert not {'torch', 'keras', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    np.testing.assert_allclose([np.load("actual.npy"), pickle.loads(pickled).predict("images")], [expected] * 2, 1e-5)


def test_resolved_recipe_repeats_the_run():
    result = run_on_images({"use": save_square_graph("N, 3, H, W"), "preprocess": "torch"}, out="run")
    np.testing.assert_array_equal(ensembler.run("run/recipe.yaml", out="repeat").oof, result.oof)
