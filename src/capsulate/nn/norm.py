"""BatchNorm that also trains on a batch with one value per channel."""

import torch
from torch import Tensor, nn


class BatchNorm(nn.modules.batchnorm._BatchNorm):
    """Over axis 1 of [N, C, ...]. A single value has no spread, so it takes the running statistics."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        if (self.training and input.numel() != input.shape[1]) or (mean := self.running_mean) is None:
            return super().forward(input)
        # The two wrappers above this call take as long as it does for one image.
        return torch.batch_norm(input, self.weight, self.bias, mean, self.running_var, False, 0.0, self.eps, True)
