"""The one way in which a kernel is registered with PyTorch, so that autograd and `torch.compile` can call it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]


class Kernel:
    """A kernel and its gradient, as the custom operators `capsulate::NAME` and `capsulate::NAME_backward`.

    PyTorch reads their schemas from the annotations of `forward` and `backward`. Anyone can call a custom operator, so
    both must check their tensors. The gradient has no gradient of its own, and a second derivative raises an error.

    Args:
        name: The operator's name.
        forward: `forward(inputs, backend, *options)` returns a list of new, contiguous tensors.
        backward: `backward(inputs, saved, d_results, backend, *options)` returns the gradient of each input.
        output_shapes: `output_shapes(inputs, *options)` returns the shapes of the tensors of `forward`.
        results: How many of those the caller gets. Any further ones are only for `backward`.
        saved: The indices of those that `backward` gets.
        predict: A quicker `forward` for a pass that nothing differentiates or traces.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., list[Tensor]],
        backward: Callable[..., list[Tensor]],
        output_shapes: Callable[..., Sequence[Shape]],
        *,
        results: int = 1,
        saved: Sequence[int] = (),
        predict: Callable[..., list[Tensor]] | None = None,
    ) -> None:
        self._output_shapes = output_shapes
        self._results = results
        self._saved = saved
        self._predict = predict or forward
        self._forward = torch.library.custom_op(f"capsulate::{name}", forward, mutates_args=())
        self._backward = torch.library.custom_op(f"capsulate::{name}_backward", backward, mutates_args=())
        self._forward.register_fake(self._empty_outputs)
        self._backward.register_fake(_empty_gradients)
        self._forward.register_autograd(self._differentiate, setup_context=self._save)

    def __call__(self, inputs: list[Tensor], backend: str, *options: object) -> list[Tensor]:
        # Going through PyTorch's dispatcher would add a tenth to one image's prediction.
        run = self._predict if _is_unobserved(inputs) else self._forward
        return run(inputs, backend, *options)[: self._results]

    def _empty_outputs(self, inputs: list[Tensor], backend: str, *options: object) -> list[Tensor]:
        return [inputs[0].new_empty(shape) for shape in self._output_shapes(inputs, *options)]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, *ctx.arguments = inputs
        ctx.input_count = len(tensors)
        ctx.result_shapes = [result.shape for result in output[: self._results]]
        ctx.save_for_backward(*tensors, *(output[index] for index in self._saved))
        ctx.set_materialize_grads(False)  # or autograd would fill a gradient of zeros for each further output

    def _differentiate(self, ctx: Any, d_outputs: list[Tensor | None]) -> tuple[Any, ...]:
        tensors = list(ctx.saved_tensors)
        inputs, saved = tensors[: ctx.input_count], tensors[ctx.input_count :]
        d_results = [
            inputs[0].new_zeros(shape) if gradient is None else gradient
            for gradient, shape in zip(d_outputs[: self._results], ctx.result_shapes, strict=True)
        ]
        d_inputs = self._backward(inputs, saved, d_results, *ctx.arguments)
        return d_inputs, *(None for _ in ctx.arguments)


def _empty_gradients(inputs: list[Tensor], *_: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _is_unobserved(inputs: list[Tensor]) -> bool:
    """Return whether neither autograd nor any compiler, tracer or subclass has to see what is done with the inputs."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return type(inputs[0]) is Tensor and not torch.overrides.has_torch_function(inputs)
