"""Adds an ensemble's resizing, views and networks to an ONNX graph."""

from collections.abc import Sequence
from functools import partial

import onnx

from ensembler.onnx_graph.builder import GraphBuilder, TensorSpec
from ensembler.onnx_graph.tracing import convert_function
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.encoder import Encoder
from ensembler.vision.encoder_files import convert_encoder
from ensembler.vision.networks.onnx_resizing import convert_resizing


def add_extractor(graph: GraphBuilder, members: Sequence[ImageCandidate], images: str) -> None:
    """Add each member's output for the tensor `images`, under the member's name."""
    frames = sorted({member.frame for member in members})
    resized = {frame: graph.add_model(convert_resizing(frame), [images]) for frame in frames}
    member_by_network = {member.network_key: member for member in members}
    networks = {key: _convert_network(member) for key, member in member_by_network.items()}
    for member in members:
        pixels = resized[member.frame]
        if member.changes:
            pixels = graph.add_model(_convert_views(member), pixels)
        graph.add_alias(graph.add_model(networks[member.network_key], pixels)[0], member.name)


def _convert_views(member: ImageCandidate) -> onnx.ModelProto:
    from ensembler.vision.networks.compilation import apply_views

    spec = TensorSpec("input", ("batch", *member.size, 3))
    return convert_function(partial(apply_views, member.changes), [spec], f"A view of {member.name}")


def _convert_network(member: ImageCandidate) -> onnx.ModelProto:
    if isinstance(member.backbone, Encoder):
        return _make_batch_dynamic(onnx.load_from_string(convert_encoder(member.backbone, member.size).model), member)
    from ensembler.vision.networks.onnx_conversion import convert_keras_model
    from ensembler.vision.networks.serialization import build_member_model

    return convert_keras_model(build_member_model(member), f"The network of {member.name}")


def _make_batch_dynamic(model: onnx.ModelProto, member: ImageCandidate) -> onnx.ModelProto:
    """If `model` has a fixed batch size, return a model that loops over the images and fills a batch with each."""
    if (batch_size := model.graph.input[0].type.tensor_type.shape.dim[0].dim_value) <= 0:
        return model
    body = GraphBuilder([TensorSpec("image", (*member.size, 3))])
    (features,) = body.add_model(model, [body.add_node("Expand", "image", [batch_size, 1, 1, 1])])
    body_model = body.build_model([body.add_node("Gather", features, 0)], [TensorSpec("row", ("features",))])
    graph = GraphBuilder([TensorSpec("input", ("batch", *member.size, 3))])
    body_graph = onnx.compose.add_prefix_graph(body_model.graph, "body/")
    rows = graph.add_node("Scan", "input", body=body_graph, num_scan_inputs=1)
    return graph.build_model([rows], [TensorSpec("output", ("batch", "features"))])
