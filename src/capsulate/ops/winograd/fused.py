"""The kernels in `cpu` as a PyTorch operator. Its inputs are the weight, the scale, the shift and the pieces."""

from torch import Tensor

from capsulate.ops.checks import kernel_inputs
from capsulate.ops.kernel import Kernel, Shape
from capsulate.ops.trials import kernels


def fused_convolution(pieces: list[Tensor], scale: Tensor, shift: Tensor, weight: Tensor) -> Tensor:
    """Return [N, H, W, outputs] for pieces [N, H, W, their channels]."""
    [outputs] = _CONVOLUTION([weight, scale, shift, *pieces], "cpu")
    return outputs


def _output_shapes(inputs: list[Tensor]) -> list[Shape]:
    weight, _, _, first, *_ = inputs
    return [(*first.shape[:3], len(weight))]


def _checked(inputs: list[Tensor]) -> list[Tensor]:
    weight, _, _, *pieces = inputs
    channels = sum(piece.shape[-1] for piece in pieces)
    names = "weight", "scale", "shift", *("features" for _ in pieces)
    of_pieces = [(*pieces[0].shape[:3], piece.shape[-1]) for piece in pieces]
    shapes = (len(weight), channels, 3, 3), (channels,), (channels,), *of_pieces
    return kernel_inputs(names, inputs, shapes, weight.device)


def _forward(inputs: list[Tensor], backend: str) -> list[Tensor]:
    return [kernels("winograd", backend).forward(*_checked(inputs))]


def _backward(inputs: list[Tensor], saved: list[Tensor], d_results: list[Tensor], backend: str) -> list[Tensor]:
    [d_outputs] = kernel_inputs(["the outputs' gradient"], d_results, _output_shapes(inputs), inputs[0].device)
    return list(kernels("winograd", backend).backward(d_outputs, *_checked(inputs)))


_CONVOLUTION = Kernel("winograd", _forward, _backward, _output_shapes)
