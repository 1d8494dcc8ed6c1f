"""The table of pretrained models."""

from dataclasses import dataclass

from ensembler.extend import Pooling, Preprocessing


@dataclass(frozen=True)
class ModelSpec:
    name: str
    feature_count: int
    """The number of features from the last layer."""
    preprocessing: Preprocessing | None
    """The preprocessing of the Keras Application with this name, or None if there is no such application."""
    size: int = 224
    min_size: int = 32
    port: str | None = None
    """The key of the architecture in `timm_architectures` that loads PyTorch weights, as config.json names it."""
    repo: str | None = None
    """The default Hugging Face repository of those weights."""
    pooling: Pooling = "avg"


MODEL_SPECS = (
    ModelSpec("ConvNeXtTiny", 768, "none", port="convnext_tiny", repo="timm/convnext_tiny.fb_in1k"),
    ModelSpec("ConvNeXtSmall", 768, "none"),
    ModelSpec("ConvNeXtBase", 1024, "none"),
    ModelSpec("ConvNeXtLarge", 1536, "none"),
    ModelSpec("ConvNeXtXLarge", 2048, "none"),
    ModelSpec("DenseNet121", 1024, "torch"),
    ModelSpec("DenseNet169", 1664, "torch"),
    ModelSpec("DenseNet201", 1920, "torch"),
    ModelSpec("DINOv2Small", 384, None, min_size=14, port="dinov2", repo="facebook/dinov2-small", pooling="cls"),
    ModelSpec("EfficientNetB0", 1280, "none", port="efficientnet_b0", repo="timm/efficientnet_b0.ra_in1k"),
    ModelSpec("EfficientNetB1", 1280, "none", 240),
    ModelSpec("EfficientNetB2", 1408, "none", 260),
    ModelSpec("EfficientNetB3", 1536, "none", 300),
    ModelSpec("EfficientNetB4", 1792, "none", 380),
    ModelSpec("EfficientNetB5", 2048, "none", 456),
    ModelSpec("EfficientNetB6", 2304, "none", 528),
    ModelSpec("EfficientNetB7", 2560, "none", 600),
    ModelSpec("EfficientNetV2B0", 1280, "none"),
    ModelSpec("EfficientNetV2B1", 1280, "none", 240),
    ModelSpec("EfficientNetV2B2", 1408, "none", 260),
    ModelSpec("EfficientNetV2B3", 1536, "none", 300),
    ModelSpec("EfficientNetV2S", 1280, "none", 384),
    ModelSpec("EfficientNetV2M", 1280, "none", 480),
    ModelSpec("EfficientNetV2L", 1280, "none", 480),
    ModelSpec("InceptionResNetV2", 1536, "tf", 299, 75),
    ModelSpec("InceptionV3", 2048, "tf", 299, 75),
    ModelSpec("MobileNet", 1024, "tf"),
    ModelSpec("MobileNetV2", 1280, "tf"),
    ModelSpec("MobileNetV3Small", 576, "none"),
    ModelSpec("MobileNetV3Large", 960, "none"),
    ModelSpec("NASNetMobile", 1056, "tf"),
    ModelSpec("NASNetLarge", 4032, "tf", 331),
    ModelSpec("ResNet18", 512, None, port="resnet18", repo="timm/resnet18.a1_in1k"),
    ModelSpec("ResNet50", 2048, "caffe", port="resnet50", repo="timm/resnet50.a1_in1k"),
    ModelSpec("ResNet101", 2048, "caffe"),
    ModelSpec("ResNet152", 2048, "caffe"),
    ModelSpec("ResNet50V2", 2048, "tf"),
    ModelSpec("ResNet101V2", 2048, "tf"),
    ModelSpec("ResNet152V2", 2048, "tf"),
    ModelSpec("VGG16", 512, "caffe"),
    ModelSpec("VGG19", 512, "caffe"),
    ModelSpec("Xception", 2048, "tf", 299, 71),
)
