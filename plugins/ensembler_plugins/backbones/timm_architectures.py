"""Ports of timm and transformers architectures to built-in Keras layers.

A layer with weights has the escaped name of its PyTorch module, which `torch_weights` uses to find its tensors.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ensembler.extend import Model, Tensor, build_without_initializers, escape_layer_name, keras
from ensembler_plugins.backbones.configuration import PortSettings

layers = keras.layers

PATCH_SIZE = 14
POSITION_EMBEDDING_KEY = "embeddings.position_embeddings"


def _add_conv(
    settings: PortSettings, x: Tensor, name: str, width: int | None, size: int = 1, stride: int = 1, bias: bool = False
) -> Tensor:
    """Depthwise if `width` is None. PyTorch pads symmetrically, whereas a strided `same` pads the end more."""
    padding = "same" if stride == 1 or settings.pad_type == "same" else "valid"
    if padding == "valid" and size > 1:
        x = layers.ZeroPadding2D(size // 2, name=escape_layer_name(f"{name}.pad"))(x)
    if width is None:
        return layers.DepthwiseConv2D(size, stride, padding, use_bias=bias, name=escape_layer_name(name))(x)
    return layers.Conv2D(width, size, stride, padding, use_bias=bias, name=escape_layer_name(name))(x)


def _add_batch_norm(settings: PortSettings, x: Tensor, name: str, activation: str | None = None) -> Tensor:
    x = layers.BatchNormalization(epsilon=settings.batch_norm_epsilon, momentum=0.9, name=escape_layer_name(name))(x)
    return layers.Activation(activation, name=escape_layer_name(f"{name}.act"))(x) if activation else x


def _add_layer_norm(settings: PortSettings, x: Tensor, name: str) -> Tensor:
    return layers.LayerNormalization(epsilon=settings.layer_norm_epsilon, name=escape_layer_name(name))(x)


def _add_mlp(x: Tensor, block: str) -> Tensor:
    """The layer scale that follows the MLP is folded into `fc2` when weights are loaded."""
    hidden = layers.Dense(4 * x.shape[-1], name=escape_layer_name(f"{block}.mlp.fc1"))(x)
    return layers.Dense(x.shape[-1], name=escape_layer_name(f"{block}.mlp.fc2"))(
        layers.Activation("gelu", name=escape_layer_name(f"{block}.act"))(hidden)
    )


def _build_resnet(
    depths: tuple[int, ...], bottleneck: bool, settings: PortSettings, x: Tensor, pooling: str | None
) -> Tensor:
    x = _add_batch_norm(settings, _add_conv(settings, x, "conv1", 64, 7, 2), "bn1", "relu")
    # After a ReLU, zero padding does not change the maximum.
    x = layers.MaxPooling2D(3, 2, name="maxpool")(layers.ZeroPadding2D(1)(x))
    for stage, depth in enumerate(depths):
        for index in range(depth):
            block, width, stride = f"layer{stage + 1}.{index}", 64 << stage, 2 if stage and not index else 1
            strided = (width, 3, stride)
            convolutions = [(width, 1, 1), strided, (4 * width, 1, 1)] if bottleneck else [strided, (width, 3, 1)]
            y = x
            for number, shape in enumerate(convolutions, 1):
                y = _add_conv(settings, y, f"{block}.conv{number}", *shape)
                y = _add_batch_norm(settings, y, f"{block}.bn{number}", "relu" if number < len(convolutions) else None)
            if x.shape[-1] != y.shape[-1]:
                x = _add_batch_norm(
                    settings,
                    _add_conv(settings, x, f"{block}.downsample.0", y.shape[-1], 1, stride),
                    f"{block}.downsample.1",
                )
            x = layers.Activation("relu", name=escape_layer_name(block))(layers.Add()([x, y]))
    return x


def _add_mbconv_block(
    settings: PortSettings, x: Tensor, block: str, has_expansion: bool, width: int, size: int, stride: int
) -> Tensor:
    channels, y = x.shape[-1], x
    if has_expansion:
        y = _add_batch_norm(settings, _add_conv(settings, y, f"{block}.conv_pw", 6 * channels), f"{block}.bn1", "silu")
    y = _add_batch_norm(
        settings,
        _add_conv(settings, y, f"{block}.conv_dw", None, size, stride),
        f"{block}.bn{1 + has_expansion}",
        "silu",
    )
    gate = layers.GlobalAveragePooling2D(keepdims=True)(y)
    gate = layers.Conv2D(channels // 4, 1, activation="silu", name=escape_layer_name(f"{block}.se.conv_reduce"))(gate)
    gate = layers.Conv2D(y.shape[-1], 1, activation="sigmoid", name=escape_layer_name(f"{block}.se.conv_expand"))(gate)
    y = _add_conv(
        settings, layers.Multiply()([y, gate]), f"{block}.conv_pwl" if has_expansion else f"{block}.conv_pw", width
    )
    y = _add_batch_norm(settings, y, f"{block}.bn{2 + has_expansion}")
    return (
        layers.Add(name=escape_layer_name(block))([x, y])
        if width == channels
        else layers.Identity(name=escape_layer_name(block))(y)
    )


def _build_efficientnet_b0(settings: PortSettings, x: Tensor, pooling: str | None) -> Tensor:
    widths, sizes = (16, 24, 40, 80, 112, 192, 320), (3, 3, 5, 3, 5, 5, 3)
    strides, depths = (1, 2, 2, 2, 1, 2, 1), (1, 2, 2, 3, 3, 4, 1)
    x = _add_batch_norm(settings, _add_conv(settings, x, "conv_stem", 32, 3, 2), "bn1", "silu")
    for stage, (width, size, stride, depth) in enumerate(zip(widths, sizes, strides, depths, strict=True)):
        for index in range(depth):
            x = _add_mbconv_block(
                settings, x, f"blocks.{stage}.{index}", stage > 0, width, size, 1 if index else stride
            )
    return _add_batch_norm(settings, _add_conv(settings, x, "conv_head", 1280), "bn2", "silu")


def _build_convnext_tiny(settings: PortSettings, x: Tensor, pooling: str | None) -> Tensor:
    x = _add_layer_norm(settings, layers.Conv2D(96, 4, 4, name=escape_layer_name("stem.0"))(x), "stem.1")
    for stage, depth in enumerate((3, 3, 9, 3)):
        if stage:
            x = _add_layer_norm(settings, x, f"stages.{stage}.downsample.0")
            x = layers.Conv2D(96 << stage, 2, 2, name=escape_layer_name(f"stages.{stage}.downsample.1"))(x)
        for block in (f"stages.{stage}.blocks.{index}" for index in range(depth)):
            y = _add_layer_norm(
                settings, _add_conv(settings, x, f"{block}.conv_dw", None, 7, bias=True), f"{block}.norm"
            )
            x = layers.Add(name=escape_layer_name(block))([x, _add_mlp(y, block)])
    if pooling:
        x = (layers.GlobalMaxPooling2D if pooling == "max" else layers.GlobalAveragePooling2D)()(x)
    return _add_layer_norm(settings, x, "head.norm")


def _build_dinov2_small(settings: PortSettings, x: Tensor, pooling: str | None) -> Tensor:
    width, head_count = 384, settings.head_count
    projection_name = escape_layer_name("embeddings.patch_embeddings.projection")
    x = layers.Conv2D(width, PATCH_SIZE, PATCH_SIZE, name=projection_name)(x)
    token_count = 1 + x.shape[1] * x.shape[2]
    x = layers.ZeroPadding1D((1, 0))(layers.Reshape((token_count - 1, width))(x))
    # No built-in layer holds a constant, so the class token and position embeddings are a dense layer applied to 1.
    # It is not trainable, since its shape depends on the input size.
    ones, positions_name = keras.ops.ones_like(x[:, 0, :1]), escape_layer_name(POSITION_EMBEDDING_KEY)
    positions = layers.Dense(token_count * width, use_bias=False, trainable=False, name=positions_name)(ones)
    x = layers.Add(name="embeddings")([x, layers.Reshape((token_count, width))(positions)])
    for block in (f"encoder.layer.{index}" for index in range(12)):
        y = _add_layer_norm(settings, x, f"{block}.norm1")
        x = layers.Add()(
            [
                x,
                layers.MultiHeadAttention(
                    head_count, width // head_count, name=escape_layer_name(f"{block}.attention")
                )(y, y),
            ]
        )
        x = layers.Add(name=escape_layer_name(block))(
            [x, _add_mlp(_add_layer_norm(settings, x, f"{block}.norm2"), block)]
        )
    return _add_layer_norm(settings, x, "layernorm")


_ARCHITECTURE_BUILDERS: dict[str, Callable[[PortSettings, Tensor, str | None], Tensor]] = {
    "resnet18": partial(_build_resnet, (2, 2, 2, 2), False),
    "resnet50": partial(_build_resnet, (3, 4, 6, 3), True),
    "efficientnet_b0": _build_efficientnet_b0,
    "convnext_tiny": _build_convnext_tiny,
    "dinov2": _build_dinov2_small,
}


def _convert_normalization(settings: PortSettings, x: Tensor) -> Tensor:
    """Convert `x`, which has ImageNet's normalization, to the normalization in `settings`."""
    imagenet = PortSettings()
    if (settings.rescale_factor, settings.mean, settings.std) == (imagenet.rescale_factor, imagenet.mean, imagenet.std):
        return x
    # pixel = (x * imagenet.std + imagenet.mean) / imagenet.rescale_factor
    ratio = settings.rescale_factor / imagenet.rescale_factor
    scale = ratio * np.array(imagenet.std) / settings.std
    offset = (ratio * np.array(imagenet.mean) - settings.mean) / settings.std
    return layers.Rescaling(scale.tolist(), offset.tolist())(x)


def build_ported_model(
    port: str, height: int, width: int, pooling: str | None, seed: int | None, settings: PortSettings | None = None
) -> Model:
    settings = settings or PortSettings()

    def build_model() -> Model:
        images = keras.Input((height, width, 3))
        return keras.Model(
            images, _ARCHITECTURE_BUILDERS[port](settings, _convert_normalization(settings, images), pooling), name=port
        )

    return build_without_initializers(build_model, seed)
