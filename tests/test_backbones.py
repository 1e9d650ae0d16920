"""Each backbone, compared with its reference implementation on the same random weights."""

import io
import json
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torchvision
import transformers
from huggingface_hub.errors import RemoteEntryNotFoundError
from PIL import Image

from biat_tsc.data.decoding import decode_image
from biat_tsc.features.encoder import infer_shapes
from biat_tsc.models import siglip
from biat_tsc.models.architecture import read_architecture
from biat_tsc.models.backbone import make_backbone
from biat_tsc.models.vit import make_vit
from biat_tsc.models.weights import from_torch, read_tensors, to_torch
from biat_tsc.utils.errors import UserError


def build_torchvision_model(name):
    model = torchvision.models.get_model(name)
    if name == "alexnet":
        model.classifier[-1] = torch.nn.Identity()
    else:
        model.fc = torch.nn.Identity()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # Default statistics would hide a swap.
            layer.running_mean.normal_(0, 0.1)
            for tensor in (layer.running_var, layer.weight.data):
                tensor.uniform_(0.5, 1.0)
    return model.eval()


def run_backbone(backbone, tensors, x):
    shapes = infer_shapes(backbone, jax.ShapeDtypeStruct(x.shape, x.dtype))[1]
    variables = from_torch(tensors, shapes, "the test's file")
    return jax.jit(lambda v, x: backbone.apply(v, x, False))(variables, x), variables


def assert_close(actual, expected):
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def make_images(size):
    torch.manual_seed(0)
    x = torch.randn(2, 3, size, size)
    return x, x.permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("name", "size"),
    [("resnet18", 65), ("resnet34", 64), ("resnet50", 64), ("alexnet", 227), ("alexnet", 160)],
)
def test_features_match_torchvision(name, size, tmp_path):
    x, channels_last = make_images(size)
    model = build_torchvision_model(name)
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    tensors = read_tensors(str(tmp_path / "weights.pth"))

    features, variables = run_backbone(make_backbone(name), tensors, channels_last)

    assert_close(features, model(x).detach().numpy())
    for key, tensor in to_torch(variables).items():
        np.testing.assert_array_equal(tensor, tensors[key])


@pytest.mark.parametrize(("name", "size"), [("dinov2_small", 224), ("dinov2_base", 45)])
def test_features_match_transformers(name, size, tmp_path):
    x, channels_last = make_images(size)
    backbone = make_backbone(name)
    model = transformers.Dinov2Model(transformers.Dinov2Config(**backbone.transformers_config))
    for tensor in model.parameters():
        tensor.data += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(tmp_path)

    features, _ = run_backbone(backbone, read_tensors(str(tmp_path)), channels_last)

    assert_close(features, model.eval()(x).pooler_output.detach().numpy())


TINY_CONFIG = {"hidden_size": 24, "num_attention_heads": 3, "num_hidden_layers": 2}
TINY_CONFIG |= {"image_size": 20, "patch_size": 4}
VISION_CONFIG = TINY_CONFIG | {"intermediate_size": 40}
TEXT_CONFIG = {
    "hidden_size": 24,
    "num_attention_heads": 3,
    "num_hidden_layers": 1,
    "intermediate_size": 8,
}


@pytest.mark.parametrize(
    ("class_name", "fields", "size"),
    [
        ("Dinov2Model", TINY_CONFIG | {"use_swiglu_ffn": True, "use_mask_token": False}, 28),
        ("Dinov2WithRegistersModel", TINY_CONFIG | {"num_register_tokens": 2, "mlp_ratio": 2}, 12),
        ("Dinov2WithRegistersForImageClassification", TINY_CONFIG, 30),
        ("ViTForImageClassification", VISION_CONFIG, 20),
        ("ViTModel", VISION_CONFIG | {"qkv_bias": False, "layer_norm_eps": 0.1}, 12),
        ("SiglipModel", {"vision_config": VISION_CONFIG, "text_config": TEXT_CONFIG}, 20),
        ("SiglipVisionModel", VISION_CONFIG, 16),
        ("CLIPModel", {"vision_config": VISION_CONFIG, "text_config": TEXT_CONFIG}, 20),
        ("CLIPVisionModel", VISION_CONFIG | {"hidden_act": "gelu"}, 28),
    ],
)
def test_each_family_matches_transformers_after_import_and_export(
    class_name, fields, size, tmp_path
):
    def compute_features(model):
        tower = getattr(model, "vision_model", model.base_model).eval()
        output = tower(x, **({} if "Dinov2" in class_name else {"interpolate_pos_encoding": True}))
        return (output[0][:, 0] if "ViT" in class_name else output.pooler_output).detach().numpy()

    x, channels_last = make_images(size)
    model = getattr(transformers, class_name)(
        getattr(transformers, class_name).config_class(**fields)
    )
    for tensor in model.parameters():
        tensor.data += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(tmp_path)
    backbone = make_vit(read_architecture(str(tmp_path)))

    features, variables = run_backbone(
        backbone, backbone.read_weights(str(tmp_path)), channels_last
    )

    assert_close(features, compute_features(model))
    (exported_directory := tmp_path / "again").mkdir()
    (exported_directory / "config.json").write_text(json.dumps(backbone.transformers_config))
    safetensors.numpy.save_file(
        to_torch(variables), exported_directory / "model.safetensors", {"format": "pt"}
    )
    assert_close(
        features, compute_features(transformers.AutoModel.from_pretrained(exported_directory))
    )


@pytest.mark.parametrize(
    ("family", "class_name", "fields"),
    [
        ("vit", "ViTImageProcessor", {}),
        ("siglip", "SiglipImageProcessor", {}),
        ("clip", "CLIPImageProcessor", {}),
        ("vit", "ViTImageProcessor", {"size": 32, "resample": 3, "image_mean": [0.1, 0.2, 0.3]}),
        ("vit", "ViTImageProcessor", {"do_normalize": False, "rescale_factor": 1 / 127.5}),
        ("dinov2", "BitImageProcessor", {"size": {"shortest_edge": 28}, "crop_size": 28}),
    ],
)
def test_preprocessing_matches_the_models_image_processor(family, class_name, fields, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    processor = getattr(transformers, class_name)(**fields)
    if fields:  # Without a processor file, the family's default applies.
        processor.save_pretrained(tmp_path)
    pil_image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(50, 50, 3), dtype="u1")
    )
    pil_image.save(file := io.BytesIO(), "PNG")

    preprocessing = make_vit(read_architecture(str(tmp_path))).preprocessing

    pixels = preprocessing.preprocess_for_evaluation(
        decode_image(file.getvalue(), preprocessing.resize, preprocessing.resample)[None]
    )
    expected = processor(pil_image, return_tensors="pt").pixel_values.permute(0, 2, 3, 1).numpy()
    assert np.abs(pixels - expected).mean() < 2e-3


def test_both_siglip_towers_match_transformers(monkeypatch):
    monkeypatch.setattr(siglip, "TEXT_BLOCK_COUNT", 2)
    monkeypatch.setattr(siglip.SigLIP, "stages", ("embeddings", "block0", "block1", "pool"))
    torch.manual_seed(0)
    shallow_config = {"num_hidden_layers": 2}
    model = transformers.SiglipModel(
        transformers.SiglipConfig(text_config=shallow_config, vision_config=shallow_config)
    ).eval()
    for tensor in model.parameters():
        tensor.data += 0.02 * torch.randn_like(tensor)
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    pil_image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype="u1")
    )
    tokens = torch.randint(siglip.VOCABULARY_SIZE, (2, siglip.SEQUENCE_LENGTH))
    tower, preprocessing = siglip.SigLIP(), siglip.PREPROCESSING

    pil_image.save(file := io.BytesIO(), "PNG")
    pixels = preprocessing.preprocess_for_evaluation(
        decode_image(file.getvalue(), preprocessing.resize, preprocessing.resample)[None]
    )
    image, _ = run_backbone(tower, tensors, pixels)
    text, _ = run_backbone(siglip.TextTower(), tensors, tokens.int().numpy())

    x = transformers.SiglipImageProcessor()(pil_image, return_tensors="pt").pixel_values
    assert np.abs(pixels - x.permute(0, 2, 3, 1).numpy()).mean() < 1e-3
    x = torch.tensor(np.asarray(pixels)).permute(0, 3, 1, 2)
    assert_close(image, model.vision_model(x).pooler_output.detach().numpy())
    assert_close(text, model.text_model(tokens).pooler_output.detach().numpy())


def test_split_backbone_computes_the_same_features():
    x, channels_last = make_images(32)
    model = build_torchvision_model("resnet18")
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    frozen, trainable = make_backbone("resnet18").split_stages("layer2")

    activations, _ = run_backbone(frozen, tensors, channels_last)

    assert activations.shape == (2, 4, 4, 128)
    assert_close(run_backbone(trainable, tensors, activations)[0], model(x).detach().numpy())


def test_missing_or_mismatched_weights_are_rejected(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read_tensors(str(tmp_path / "absent.safetensors"))
    safetensors.torch.save_file({"conv1.weight": torch.ones(3)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="does not fit the backbone"):
        tensors = read_tensors(str(tmp_path / "other.safetensors"))
        run_backbone(make_backbone("resnet18"), tensors, make_images(32)[1])


def test_weights_fall_back_to_the_pytorch_file(tmp_path, monkeypatch):
    def fake_download(repository, name, revision):
        if name != "pytorch_model.bin":
            raise RemoteEntryNotFoundError(name, response=mock.MagicMock())
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fake_download)
    torch.save({"layer.weight": torch.ones(3)}, tmp_path / "pytorch_model.bin")
    for source in ("some/model", str(tmp_path)):
        assert read_tensors(source)["layer.weight"].tolist() == [1, 1, 1]


def test_reading_weights_executes_no_code(tmp_path):
    class TouchOnUnpickle:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    torch.save({"conv1.weight": TouchOnUnpickle()}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match="plain weights"):
        read_tensors(str(tmp_path / "weights.pth"))
    assert not (tmp_path / "touched").exists()
