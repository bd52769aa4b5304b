"""Vector capsule layers (Sabour, Frosst and Hinton 2017)."""

import math

import torch
from torch import Tensor, nn

from capsulate.memory import require_memory
from capsulate.nn.routed import RuledLayer
from capsulate.nn.routing import LayerSizes, Routing, routing_for
from capsulate.ops import Window, cast_votes, convolve, dynamic_routing, length, squash
from capsulate.validation import require


class VectorPrimaryCapsules(nn.Conv2d):
    """Turns features [N, channels, H, W] into squashed capsules [N, Y * X * types, size].

    A capsule is `size` consecutive channels of one convolution at one position. There is no padding.
    """

    def __init__(self, channels: int, types: int = 32, size: int = 8, window: int = 9, stride: int = 2) -> None:
        super().__init__(channels, types * size, window, stride)
        self.types, self.size = types, size
        # Features are channels-last, and a weight in another layout would be reordered at every call.
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def count(self, height: int, width: int) -> int:
        """Return how many capsules features of this size give."""
        return self.types * math.prod(self.grid(height, width))

    def grid(self, height: int, width: int) -> tuple[int, int]:
        window, stride = self.kernel_size[0], self.stride[0]
        return (height - window) // stride + 1, (width - window) // stride + 1

    def convolve(self, features: Tensor) -> Tensor:
        """Return the capsules before the squash, as [N, types * size, Y, X]."""
        return convolve(features, self.weight, self.bias, self.stride[0])

    def group(self, convolved: Tensor) -> Tensor:
        return squash(convolved.permute(0, 2, 3, 1).unflatten(-1, (self.types, self.size)).flatten(1, 3))

    def forward(self, input: Tensor) -> Tensor:
        return self.group(self.convolve(input))


class VectorClassCapsules(RuledLayer):
    """Routes capsules [N, children, child_size] to class capsules [N, classes, size].

    Routing is dynamic, unless a `variant` gives another rule. That takes the children's lengths as their activations,
    and its poses are the result, without BatchNorm.
    """

    def __init__(
        self,
        children: int,
        classes: int,
        size: int = 16,
        child_size: int = 8,
        *,
        iterations: int = 3,
        variant: str | Routing | None = None,
    ) -> None:
        super().__init__()
        shape = torch.Size([children, classes, size, child_size])
        require(min(*shape, iterations) >= 1, "Children, classes, sizes and iterations start at 1.")
        remedy = "They grow with pixels × classes: use a smaller image size, or the matrix model."
        require_memory(4 * shape.numel(), "The class capsules' weights", remedy)
        self.iterations, self.is_dynamic = iterations, variant is None
        if variant is None:
            limit = math.sqrt(6 / (classes * children * (size + child_size)))
            self._learn(torch.empty(shape).uniform_(-limit, limit), {})
        else:
            self.routing = routing_for(variant)
            self.iterations = iterations if self.routing.takes_iterations else 1
            sizes = LayerSizes(children, classes, child_size, size, (children, classes, child_size, size))
            self._learn(self.routing.initial_weight(sizes).mT.contiguous(), self.routing.initial_parameters(sizes))

    def forward(self, children: Tensor) -> Tensor:
        if self.is_dynamic:
            return dynamic_routing(children, self.weight, self.iterations).to(self.weight.dtype)
        grid = children[:, None, None]
        activations = length(grid) if self.routing.weigh_children else torch.ones_like(grid[..., 0])
        poses, logits = self._routed(cast_votes(grid, activations, self.weight.mT, Window(1)), None, None)
        return (poses + 0 * logits[..., None]).flatten(1, 3)  # so that each of the rule's parameters gets a gradient

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]} → {self.weight.shape[1]}, iterations={self.iterations}"
