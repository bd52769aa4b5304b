"""BatchNorm that also trains on a batch with one value per channel."""

import torch
from torch import Tensor

from capsulate.ops.internals import BatchNormBase
from capsulate.ops.moments import Moments


class BatchNorm(BatchNormBase):
    """Normalises axis 1 of [N, C, ...]. A single value has no variance, so it takes the running statistics."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def _track(self, moments: Moments, count: int) -> None:
        """Move the running statistics, as `forward` does, by a batch's moments of `count` values a channel."""
        assert self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(moments.mean.detach(), momentum)
        self.running_var.lerp_(moments.variance.detach() * (count / (count - 1)), momentum)

    def scale_and_shift(self, moments: Moments | None, count: int) -> tuple[Tensor, Tensor]:
        """Return the map [C] and [C] that `forward` applies, for a kernel that applies it itself.

        In training it takes the `moments` of the batch's `count` values a channel, and moves the running statistics.
        """
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = moments or (self.running_mean, self.running_var)
        if moments:
            self._track(moments, count)
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - mean * scale

    def forward(self, input: Tensor) -> Tensor:
        mean = self.running_mean
        if mean is None or (self.training and input.numel() != input.shape[1]):
            return super().forward(input)
        # The two wrappers above this call take as long as it does for one image.
        return torch.batch_norm(input, self.weight, self.bias, mean, self.running_var, False, 0.0, self.eps, True)
