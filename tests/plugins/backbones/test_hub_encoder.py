import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import yaml

import ensembler
from encoder_samples import TEXTS, embed_images, load_backbone, make_tokenizer, save_and_load, write_images
from ensembler.errors import RecipeError
from ensembler.recipe.validation import read_recipe
from ensembler.vision.encoder_files import convert_encoder

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = {**LAYERS, "image_size": 16, "patch_size": 8}
TEXT = {**LAYERS, "vocab_size": 7, "max_position_embeddings": 12, "pad_token_id": 0}
SQUARE = {"height": 16, "width": 16}


@pytest.fixture(autouse=True)
def seed_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


def save_model(*parts):
    for part in parts:
        part.save_pretrained("model")
    return parts[0].eval(), *parts[1:]


def make_fast_tokenizer(**options):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), pad_token="[PAD]", **options)


def save_vit():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    return save_model(model, transformers.ViTImageProcessorPil(size=SQUARE))


def save_bert():
    return save_model(transformers.BertModel(transformers.BertConfig(**TEXT)), make_fast_tokenizer())


def save_towers(family):
    text_config = {**TEXT, "bos_token_id": 2, "eos_token_id": 6}
    config = getattr(transformers, f"{family}Config")(text_config=text_config, vision_config=VISION)
    model = getattr(transformers, f"{family}Model")(config)
    if family == "CLIP":
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=SQUARE)
        return save_model(model, processor, make_fast_tokenizer())
    tokenizer = make_fast_tokenizer(model_input_names=["input_ids"])
    return save_model(model, transformers.SiglipImageProcessorPil(size=SQUARE), tokenizer)


def test_timm_model_from_hub_matches_timm():
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(image) for image in write_images()]))
    assert_close(embed_images("hf:timm/resnet18.a1_in1k"), expected)


def test_saved_recipe_pins_revision():
    backbone = load_backbone("hf:timm/resnet18.a1_in1k")
    options = backbone.model_dump(mode="json")
    assert len(options["repo"].partition("@")[2]) == 40
    assert load_backbone(options).fingerprint() == backbone.fingerprint()


def test_sentence_model_from_hub_matches_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    repo = "sentence-transformers/all-MiniLM-L6-v2"
    actual = load_backbone({"use": f"hf:{repo}", "prompt": "query: "}).load_text_function()(TEXTS)
    assert_close(actual, SentenceTransformer(repo).encode(TEXTS, prompt="query: "))


def test_classifier_checkpoint_gives_class_token_instead_of_untrained_pooler():
    model, processor = save_vit()
    expected = model.vit(**processor(write_images(), return_tensors="pt")).last_hidden_state[:, 0]
    assert_close(embed_images("hf:model"), expected)


def test_transformer_interpolates_positions_at_another_size():
    model, processor = save_vit()
    pixels = processor(write_images(), size={"height": 24, "width": 24}, return_tensors="pt")
    expected = model.vit(**pixels, interpolate_pos_encoding=True).last_hidden_state.mean(1)
    assert_close(embed_images({"use": "hf:model", "pooling": "avg"}, views={"size": 24}), expected)


def test_convolutional_model_applies_crop_fraction():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.9)
    model, _ = save_model(transformers.ResNetModel(config), processor)
    expected = model(**processor(write_images(), return_tensors="pt")).pooler_output.flatten(1)
    assert_close(embed_images("hf:model"), expected)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_image_tower_matches_transformers(family):
    model, processor, _ = save_towers(family)
    expected = model.get_image_features(**processor(write_images(), return_tensors="pt")).pooler_output
    assert_close(embed_images("hf:model"), expected)


@pytest.mark.parametrize(("family", "padding"), [("CLIP", True), ("Siglip", "max_length")])
def test_text_tower_matches_transformers(family, padding):
    model, _, tokenizer = save_towers(family)
    inputs = tokenizer(TEXTS, padding=padding, truncation=True, max_length=12, return_tensors="pt")
    actual = load_backbone("hf:model").with_default_modality("text").load_text_function()(TEXTS)
    assert_close(actual, model.get_text_features(**inputs).pooler_output)


def embed_separately(model, tokenizer, prompt=""):
    inputs = (tokenizer(prompt + text, truncation=True, max_length=12, return_tensors="pt") for text in TEXTS)
    return torch.cat([model(**item).last_hidden_state.mean(1) for item in inputs])


def test_text_model_averages_tokens_without_padding():
    expected = embed_separately(*save_bert())
    assert_close(load_backbone("hf:model").load_text_function()(TEXTS), expected)


def test_saved_text_model_predicts_without_its_directory():
    expected = embed_separately(*save_bert(), prompt="c ")
    saved = save_and_load(load_backbone({"use": "hf:model", "prompt": "c "}))
    shutil.rmtree("model")
    assert_close(saved.load_text_function()(TEXTS), expected)


def test_converted_image_model_matches_transformers():
    model, processor = save_vit()
    images = write_images(sizes=[(16, 16)] * 5)
    expected = model.vit(**processor(images, return_tensors="pt")).last_hidden_state[:, 0]
    assert_close(convert_encoder(load_backbone("hf:model"), (16, 16)).load_image_function()(np.stack(images)), expected)


def test_changed_local_weights_miss_the_cache():
    write_images()
    save_vit()
    before = embed_images("hf:model")
    save_vit()
    assert not np.allclose(embed_images("hf:model"), before)


def test_local_directory_is_relative_to_recipe(monkeypatch):
    save_vit()
    candidates = {"use": "images", "path": "images", "backbones": ["hf:model"]}
    (path := Path("recipe.yaml").absolute()).write_text(yaml.dump({"candidates": candidates, "metric": "accuracy"}))
    monkeypatch.chdir("model")
    source = read_recipe(str(path), (), ensembler.Registry.installed()).candidates
    assert [candidate.name for candidate in source.list_candidates()] == ["model_16x16"]


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_missing_weights_are_rejected():
    save_vit()
    write_images()
    edit_json("model/config.json", num_hidden_layers=2)
    with pytest.raises(ensembler.EnsemblerError, match="has no weights for .* would be random"):
        embed_images("hf:model")


def test_processor_with_other_geometry_is_rejected():
    save_vit()
    write_images()
    edit_json("model/preprocessor_config.json", size={"shortest_edge": 16})
    with pytest.raises(RecipeError, match="does more than resize to one size"):
        embed_images("hf:model")


def test_custom_code_does_not_run_without_trust():
    save_bert()
    Path("model/custom.py").write_text("open('executed', 'w').close()")
    edit_json("model/config.json", auto_map={"AutoModel": "custom.Model"})
    with pytest.raises(ValueError, match="runs Python code of its own.*trust: true"):
        load_backbone("hf:model")
    assert not Path("executed").exists()


@pytest.mark.parametrize("value", ["true", "Yes", "1"])
def test_recipe_file_needs_trust_to_set_trust(value):
    save_bert()
    source = f"{{use: table, path: t.csv, backbones: [{{use: 'hf:model', trust: {value}}}]}}"
    Path("recipe.yaml").write_text(f"metric: accuracy\ncandidates: {source}")
    for run_recipe in (ensembler.run, ensembler.embed):
        with pytest.raises(RecipeError, match="line 2: `trust` lets a model run its own code.*--trust"):
            run_recipe("recipe.yaml")
    assert read_recipe("recipe.yaml", (), ensembler.Registry.installed(), trust=True).candidates.backbones[0].trust


def test_pickled_weights_need_trust():
    model, tokenizer = save_bert()
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    Path("model/model.safetensors").unlink()
    with pytest.raises(ValueError, match="pickled weights can execute arbitrary code"):
        load_backbone("hf:model")
    trusted = load_backbone({"use": "hf:model", "trust": True})
    assert_close(trusted.load_text_function()(TEXTS), embed_separately(model, tokenizer))


def test_text_model_is_rejected_for_images():
    save_bert()
    with pytest.raises(RecipeError, match="model embeds text, but the inputs are images"):
        embed_images("hf:model")


def test_failed_download_names_the_model(monkeypatch):
    def reject_download(*_, **__):
        raise OSError("The connection failed.\nMore.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", reject_download)
    with pytest.raises(RecipeError, match="hf:some/one could not be downloaded: The connection failed"):
        embed_images("hf:some/one")
