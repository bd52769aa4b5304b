"""BatchNorm that also trains on a batch with one value per channel."""

import torch
from torch import Tensor

from capsulate.ops.internals import BatchNormBase


class BatchNorm(BatchNormBase):
    """Normalises axis 1 of [N, C, ...]. A single value has no variance, so it takes the running statistics."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        mean = self.running_mean
        if mean is None or (self.training and input.numel() != input.shape[1]):
            return super().forward(input)
        # The two wrappers above this call take as long as it does for one image.
        return torch.batch_norm(input, self.weight, self.bias, mean, self.running_var, False, 0.0, self.eps, True)
