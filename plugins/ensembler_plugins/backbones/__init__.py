"""The built-in backbones. Importing this package does not load Keras, PyTorch or ONNX."""

from ensembler import Backbone, hookimpl
from ensembler_plugins.backbones.custom_model import KerasModel
from ensembler_plugins.backbones.function import FunctionEncoder
from ensembler_plugins.backbones.hub.encoder import HubEncoder
from ensembler_plugins.backbones.onnx_file.encoder import OnnxEncoder
from ensembler_plugins.backbones.pretrained import PRETRAINED_BACKBONES


@hookimpl
def ensembler_backbones() -> list[type[Backbone]]:
    # A Keras model is callable too, so its shorthand must precede the function's.
    return [*PRETRAINED_BACKBONES.values(), KerasModel, HubEncoder, OnnxEncoder, FunctionEncoder]
