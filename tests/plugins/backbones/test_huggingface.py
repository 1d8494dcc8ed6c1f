import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from ensembler.errors import InputError
from ensembler.vision.networks.builder import build_network
from ensembler_plugins.backbones import huggingface, timm_architectures
from ensembler_plugins.backbones.model_specs import MODEL_SPECS
from zoo_samples import get_single_embedding, make_image_source, run_embed, write_class_directories, write_noise_images

# The standard deviation of each quarter of timm's or transformers' features for `make_noise_image(0, 45, 58)`.
EXPECTED_DEVIATIONS = {
    "ResNet18": [0.32121, 0.25258, 0.62797, 0.18753],
    "DINOv2Small": [2.02307, 2.06727, 2.11095, 2.24517],
}


@pytest.mark.parametrize("name", EXPECTED_DEVIATIONS)
def test_hub_weights_match_pytorch_features(name):
    features = get_single_embedding(
        run_embed(write_noise_images("one", ["a.png"], 45, 58), backbones=name, views={"height": 45, "width": 58})
    )
    np.testing.assert_allclose(features.reshape(4, -1).std(axis=1), EXPECTED_DEVIATIONS[name], atol=2e-5)


@pytest.mark.parametrize(
    "spec", [spec for spec in MODEL_SPECS if spec.port and spec.preprocessing], ids=lambda spec: spec.name
)
def test_ported_model_has_specified_feature_count(spec):
    assert timm_architectures.build_ported_model(spec.port, 32, 32, "avg", None).output_shape[-1] == spec.feature_count


def test_hub_download_failure_lists_alternatives(monkeypatch):
    def reject_download(*_, **__):
        raise FileNotFoundError("The connection failed.\nMore.")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", reject_download)
    with pytest.raises(InputError, match="hf:some/one could not be downloaded: The connection failed. .*imagenet"):
        run_embed(write_class_directories(), backbones={"use": "ResNet50", "weights": "hf:some/one"})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "efficientnet_lite0"}, "describes a 'efficientnet_lite0'"),
        ({"architecture": "efficientnet_b0", "model_args": {"act_layer": "relu"}}, "sets act_layer='relu'"),
        ([], "cannot be read"),
    ],
)
def test_hub_repository_with_similar_architecture_is_rejected(config, message, monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name, **_: tmp_path / name)
    with pytest.raises(InputError, match=message):
        run_embed(write_class_directories(), backbones={"use": "EfficientNetB0", "weights": "hf:some/one"})


@pytest.mark.parametrize(
    ("modify_tensors", "message"),
    [
        (lambda tensors: tensors.pop("bn1.bias"), "it lacks the tensor 'bn1.bias'"),
        (lambda tensors: tensors.update({"layer1.2.bn1.bias": np.ones(64)}), "unexpected tensor 'layer1.2.bn1.bias'"),
        (lambda tensors: tensors.update({"bn1.bias": np.ones(3)}), "shape"),
    ],
)
def test_load_torch_weights_rejects_mismatched_tensors(modify_tensors, message):
    tensors = safetensors.numpy.load_file(huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    modify_tensors(tensors)
    safetensors.numpy.save_file(tensors, "custom.safetensors")
    (backbone,) = make_image_source("unused", {"use": "ResNet18", "weights": "custom.safetensors"}).backbones
    with pytest.raises(InputError, match=f"custom.safetensors does not contain weights for ResNet18: .*{message}"):
        build_network(backbone, 32, 32)


@pytest.mark.parametrize("revision", ["refs/pr/1", "v1.0"])
def test_hub_download_receives_revision(revision, monkeypatch):
    def reject_download(repo, name, revision, **_):
        raise OSError(f"requested {repo} at {revision}")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", reject_download)
    with pytest.raises(InputError, match=f"requested some/one at {revision}"):
        run_embed(write_class_directories(), backbones={"use": "ResNet18", "weights": f"hf:some/one@{revision}"})


def test_download_optional_file_returns_none_for_absent_file(monkeypatch):
    def reject_download(*_, **__):
        raise huggingface_hub.errors.EntryNotFoundError("404")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", reject_download)
    assert huggingface.download_optional_file("some/one", "preprocessor_config.json", "") is None
