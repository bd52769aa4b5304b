"""From a model to its operations. BatchNorm and ReLU go into the operation before them, where they alone read it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from capsulate.lowered.operations import (
    Affine,
    Buffer,
    Convolution,
    MatrixRouting,
    Operation,
    PooledLinear,
    Program,
    Scaling,
    Standardization,
    VectorRouting,
)
from capsulate.models import Model
from capsulate.models.blocks import ConvTrunk, PreActivated, Skip
from capsulate.models.capsnet import CapsNet
from capsulate.models.cnn import ConvolutionalNetwork
from capsulate.models.matrix import MatrixCapsuleNetwork
from capsulate.models.residual_capsnet import ResidualCapsNet
from capsulate.models.vector import SingleHeadModel
from capsulate.nn import EMRouting, VariationalRouting
from capsulate.nn.matrix import RoutedCapsules
from capsulate.nn.norm import BatchNorm

_MODELS = MatrixCapsuleNetwork, ConvolutionalNetwork, ResidualCapsNet, CapsNet
_LAYERS = ConvTrunk, nn.Sequential, PreActivated, Skip, nn.Conv2d, BatchNorm, nn.ReLU


def why_not_lowered(model: Model) -> str:
    """Return what the model has that no operation covers, or an empty string."""
    options = model.options.to_dict()
    if type(model) not in _MODELS:
        return f"the {model.name} model"
    trunk = model.get_submodule("trunk")
    if type(trunk) is not ConvTrunk or not all(type(layer) in _LAYERS for layer in trunk.modules()):
        return "a trunk of your own"
    layers = [layer for layer in model.modules() if isinstance(layer, RoutedCapsules)]
    if any(layer.padding for layer in layers):
        return "padding in a capsule layer"
    rules = {type(layer.routing) for layer in layers}
    is_covered = rules <= {EMRouting, VariationalRouting} and (layers or "variant" not in options)
    return "" if is_covered else f"the routing rule {options.get('variant', 'that it has')}"


def lower(model: Model) -> Program:
    """Return the operations that the model computes in evaluation mode."""
    assert not why_not_lowered(model)
    builder = _Builder(model)
    builder.add(model.get_submodule("trunk"))
    if isinstance(model, MatrixCapsuleNetwork):
        maps = builder.top
        children = builder.convolve(model.primary.pose, maps), builder.convolve(model.primary.activation, maps)
        for layer in *model.convolutional, model.head:
            children = builder.route(layer, *children)
    elif isinstance(model, SingleHeadModel):
        builder.add(model.primary)
        outputs = Buffer(1, 1, model.classes * model.head.weight.shape[2]), Buffer(1, 1, model.classes)
        builder.append(VectorRouting((builder.top,), outputs, _own(model.head.weight), model.head.iterations))
    elif isinstance(model, ConvolutionalNetwork):
        builder.add(model.convolutional)
        outputs = Buffer(1, 1, builder.top.channels), Buffer(1, 1, model.classes)
        builder.append(PooledLinear((builder.top,), outputs, _own(model.head.weight), _own(model.head.bias)))
    head = builder.operations[-1]
    return Program(tuple(builder.operations), head.inputs[0] if isinstance(head, MatrixRouting) else head.outputs[0])


class _Builder:
    def __init__(self, model: Model) -> None:
        channels, *sides = model.input_shape
        self.top, standardize = Buffer(sides[0], sides[1], channels), model.standardize
        self.operations: list[Operation] = []
        self.skipped: set[Buffer] = set()  # which a skip will read as they are now
        if standardize.mode == "image":
            self.append(Standardization((self.top,), (replace(self.top),)))
        elif standardize.mode == "dataset":
            mean, spread = _own(standardize.mean).flatten(), _own(standardize.spread).flatten()
            self.affine(Scaling(1 / spread, -mean / spread))
        else:  # in C, the first operation also turns the pixels into what the second reads
            self.affine(_scaling(None, channels))

    def append(self, operation: Operation) -> None:
        self.operations.append(operation)
        self.top = operation.outputs[0]

    def add(self, layer: nn.Module) -> None:
        if isinstance(layer, nn.Sequential):
            start = self.top
            if isinstance(layer, Skip):
                self.skipped.add(start)
            for inner in layer:
                self.add(inner)
            if isinstance(layer, Skip):
                self.affine(_scaling(None, start.channels), start)
        elif isinstance(layer, nn.Conv2d):
            self.convolve(layer, self.top)
        elif isinstance(layer, nn.ReLU):
            self.operations.append(replace(self._reopened(), relu=True))
        else:
            self._fold(_scaling(layer, self.top.channels))

    def affine(self, scaling: Scaling, *others: Buffer) -> None:
        self.append(Affine((self.top, *others), (replace(self.top),), scaling))

    def _reopened(self) -> Convolution | Affine:
        """Take back the last operation, or a new one that changes nothing where that has to stay as it is."""
        last = self.operations[-1]
        if not isinstance(last, Convolution | Affine) or last.relu or self.top in self.skipped:
            self.affine(_scaling(None, self.top.channels))
        last = self.operations.pop()
        assert isinstance(last, Convolution | Affine)
        return last

    def _fold(self, scaling: Scaling) -> None:
        if isinstance(last := self._reopened(), Affine):
            self.append(replace(last, scaling=last.scaling.then(scaling)))
        else:
            self.append(replace(last, weight=last.weight * scaling.scale.view(-1, 1, 1, 1), bias=scaling(last.bias)))

    def convolve(self, layer: nn.Conv2d, maps: Buffer) -> Buffer:
        window, stride, padding = layer.kernel_size[0], layer.stride[0], int(layer.padding[0])
        rows, columns = ((side + 2 * padding - window) // stride + 1 for side in (maps.rows, maps.columns))
        weight = _own(layer.weight).to(memory_format=torch.channels_last)
        bias = weight.new_zeros(len(weight)) if layer.bias is None else _own(layer.bias)
        self.append(Convolution((maps,), (Buffer(rows, columns, len(weight)),), weight, bias, stride, padding))
        return self.top

    def route(self, layer: Any, poses: Buffer, logits: Buffer) -> tuple[Buffer, Buffer]:
        weight, (rows, columns) = _own(layer.weight), layer.window.parent_grid(poses.rows, poses.columns)
        outputs = Buffer(rows, columns, weight[0].numel()), Buffer(rows, columns, weight.shape[1])
        biases = {name: _own(getattr(layer, name)) for name in layer.routing.biases}
        of_poses = _scaling(getattr(layer, "pose_norm", None), outputs[0].channels)
        of_logits = _scaling(getattr(layer, "logit_norm", None), outputs[1].channels)
        settings = layer.window, layer.iterations, layer.routing, biases, of_poses, of_logits
        self.append(MatrixRouting((poses, logits), outputs, weight, *settings))
        return outputs


def _scaling(norm: Any, channels: int) -> Scaling:
    if norm is None:
        return Scaling(*(torch.full([channels], value, dtype=torch.float32, device="cpu") for value in (1, 0)))
    spread = (_own(norm.running_var) + norm.eps).sqrt()
    centring = Scaling(1 / spread, -_own(norm.running_mean) / spread)
    return centring.then(Scaling(_own(norm.weight), _own(norm.bias))) if norm.affine else centring


def _own(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32, copy=True)
