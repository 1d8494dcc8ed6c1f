import json
import pickle
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from ensembler.errors import InputError
from ensembler_plugins.backbones import configuration
from zoo_samples import get_single_embedding, make_image_source, run_embed, write_noise_images

TF_REPOSITORY = "timm/tf_efficientnet_b0.ns_jft_in1k"
DINOV2 = {"model_type": "dinov2"}
RESNET18 = {"architecture": "resnet18"}


def write_weights(config=None, preprocessor=None, stem=(0.0,), metadata=None):
    safetensors.numpy.save_file({"conv_stem.weight": np.asarray(stem, np.float32)}, "model.safetensors", metadata)
    write_configs(config, preprocessor)


def write_configs(config=None, preprocessor=None):
    for name, content in (("config.json", config), ("preprocessor_config.json", preprocessor)):
        if content is not None:
            Path(name).write_text(json.dumps(content))


def create_backbone(name, weights="model.safetensors", **options):
    return make_image_source("unused", {"use": name, "weights": weights, **options}).backbones[0]


def resolve_overrides(name, **options):
    return create_backbone(name, **options)._resolve_settings().model_dump(exclude_defaults=True)


@pytest.mark.parametrize(
    ("name", "repository", "config", "preprocessor", "expected"),
    [
        ("EfficientNetB0", TF_REPOSITORY, None, None, [0.61792, 0.67075, 0.62078, 0.61012]),
        (
            "EfficientNetB0",
            "timm/efficientnet_b0.ra_in1k",
            {
                "architecture": "efficientnet_b0",
                "model_args": {"pad_type": "same", "bn_eps": 2e-3},
                "mean": [0.5, 0.4, 0.3],
                "std": [0.5, 0.6, 0.7],
            },
            None,
            [0.23014, 0.22884, 0.22731, 0.29974],
        ),
        (
            "DINOv2Small",
            "facebook/dinov2-small",
            {**DINOV2, "num_attention_heads": 12, "layer_norm_eps": 1e-4},
            {"image_mean": 0.5, "image_std": [0.5, 0.6, 0.7], "rescale_factor": 0.005},
            [2.26874, 2.44136, 2.36282, 2.29248],
        ),
    ],
)
def test_local_weights_match_pytorch_features(name, repository, config, preprocessor, expected):
    """`expected` is the standard deviation of each quarter of PyTorch's features for `make_noise_image(0, 45, 58)`."""
    try:
        Path("model.safetensors").symlink_to(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"{repository} is not available: {error}")
    write_configs(config, preprocessor)
    backbone = {"use": name, "weights": "model.safetensors"}
    features = get_single_embedding(
        run_embed(write_noise_images("one", ["a.png"], 45, 58), backbones=backbone, views={"height": 45, "width": 58})
    )
    np.testing.assert_allclose(features.reshape(4, -1).std(axis=1), expected, atol=2e-5)


@pytest.mark.parametrize("weights", ["model.safetensors", "hf:some/one"])
@pytest.mark.parametrize(
    ("name", "config", "preprocessor", "expected"),
    [
        (
            "EfficientNetB0",
            {"architecture": "tf_efficientnet_b0", "pretrained_cfg": {"std": [0.5] * 3}},
            None,
            {"pad_type": "same", "batch_norm_epsilon": 1e-3, "std": (0.5,) * 3},
        ),
        ("ResNet18", {**RESNET18, "mean": [0, 0, 0], "model_args": {"drop_rate": 0.2}}, None, {"mean": (0,) * 3}),
        (
            "DINOv2Small",
            {**DINOV2, "num_attention_heads": 8},
            {"do_normalize": False, "do_rescale": False, "image_mean": 0.5},
            {"head_count": 8, "mean": (0,) * 3, "std": (1,) * 3, "rescale_factor": 1},
        ),
    ],
)
def test_resolve_settings_applies_configuration(name, config, preprocessor, expected, weights, monkeypatch):
    write_weights(config, preprocessor)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name, **_: name)
    assert resolve_overrides(name, weights=weights) == expected


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("ResNet50", {"architecture": "resnetblur50"}, "describes a 'resnetblur50'"),
        ("ResNet18", {**RESNET18, "model_args": {"output_stride": 8}}, "output_stride=8, and only 32"),
        ("ResNet18", {**RESNET18, "model_args": {"aa_layer": "blur"}}, "aa_layer='blur'"),
        ("ResNet18", {**RESNET18, "model_args": {"global_pool": "max"}}, "`pooling` is 'avg'"),
        ("ResNet18", {**RESNET18, "mean": 0.5, "pretrained_cfg": {"mean": 0.4}}, "conflicting values"),
        ("ResNet18", {**RESNET18, "std": 0}, "std=0 is invalid"),
        ("DINOv2Small", {**DINOV2, "hidden_act": "relu"}, "hidden_act='relu'"),
        ("DINOv2Small", {**DINOV2, "num_attention_heads": 5}, "does not divide"),
    ],
)
def test_resolve_settings_rejects_unsupported_configuration(name, config, message):
    write_weights(config)
    with pytest.raises(InputError, match=f"config.json cannot be applied to {name}: .*{message}"):
        resolve_overrides(name)


def test_resolve_settings_accepts_unambiguous_weights_without_config():
    write_weights()
    assert resolve_overrides("ResNet18") == {}


def test_resolve_settings_rejects_ambiguous_weights_without_config():
    write_weights()
    with pytest.raises(InputError, match="same tensors but different padding.*`config` option"):
        resolve_overrides("EfficientNetB0")


def test_resolve_settings_reads_architecture_from_metadata():
    write_weights(metadata={"architecture": "tf_efficientnet_b0"})
    assert resolve_overrides("EfficientNetB0")["pad_type"] == "same"


@pytest.mark.parametrize(("architecture", "expected"), [("tf_efficientnet_b0", "same"), ("efficientnet_b0", None)])
def test_resolve_settings_recognizes_fine_tuned_weights(architecture, expected):
    signs = np.unpackbits(np.frombuffer(bytes.fromhex(configuration._STEM_SIGNS[architecture]), np.uint8))
    write_weights(stem=signs - 0.5 + np.random.default_rng(0).normal(0, 0.35, len(signs)))
    assert resolve_overrides("EfficientNetB0").get("pad_type") == expected


def test_config_option_replaces_adjacent_config():
    write_weights({"architecture": "vit_base_patch16_224"})
    Path("other.json").write_text(json.dumps({**RESNET18, "std": 1}))
    assert resolve_overrides("ResNet18", config="other.json") == {"std": (1, 1, 1)}


def test_fingerprint_changes_with_adjacent_config():
    write_weights(RESNET18)
    before = create_backbone("ResNet18").fingerprint()
    write_configs({**RESNET18, "mean": 0.5})
    assert create_backbone("ResNet18").fingerprint() != before


def test_format_1_pickle_ignores_adjacent_config():
    write_weights({**RESNET18, "mean": 0.5})
    backbone = create_backbone("ResNet18")
    del vars(backbone)["config"]
    assert pickle.loads(pickle.dumps(backbone))._resolve_settings() == configuration.PortSettings()
