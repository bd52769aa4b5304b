"""Dynamic routing in plain PyTorch. It stores every vote, and is the oracle for the kernels."""

import torch
from torch import Tensor

from capsulate.ops.assignments import report_assignments
from capsulate.ops.vectors import squash


def reference_routing(poses: Tensor, weight: Tensor, iterations: int) -> Tensor:
    with torch.autocast(poses.device.type, enabled=False):
        votes = torch.einsum("nik,ijdk->njid", poses, weight).contiguous()
        logits = torch.zeros_like(votes[..., 0])
        for iteration in range(iterations):
            assignments = logits.softmax(1)  # over parents
            report_assignments(assignments.transpose(1, 2))
            parents = squash((assignments[:, :, None] @ votes)[:, :, 0])
            if iteration + 1 < iterations:
                logits = logits + (votes @ parents[..., None])[..., 0]
    return parents
