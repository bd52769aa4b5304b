"""What matrix and vector layers share: a routing rule, and the parameters that it asks for."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from capsulate.nn.routing import Routing
from capsulate.ops import Votes
from capsulate.validation import require


class RuledLayer(nn.Module):
    """A layer that routes by a rule. Its `iterations` may be changed at any time."""

    iterations: int
    routing: Routing
    weight: Tensor

    def _learn(self, weight: Tensor, parameters: dict[str, Tensor]) -> None:
        if weight.numel():
            self.weight = nn.Parameter(weight)
        else:  # for a rule that needs no votes
            self.register_buffer("weight", weight, persistent=False)
        self._rule_parameters = tuple(parameters)
        for name, value in parameters.items():
            require(not hasattr(self, name), f"A layer already has a {name}. Give the rule's parameter another name.")
            self.register_parameter(name, nn.Parameter(value))

    def _routed(self, votes: Votes, earlier: Tensor | None, iterations: int | None) -> tuple[Tensor, Tensor]:
        votes.earlier = None if earlier is None else earlier.to(votes.poses.dtype)
        parameters = {name: getattr(self, name).to(votes.poses.dtype) for name in self._rule_parameters}
        device = votes.poses.device.type
        # Routing is never in half precision.
        is_halved = device != "meta" and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_halved else nullcontext():
            poses, logits = self.routing.route(votes, iterations or self.iterations, parameters)
        return poses.to(self.weight.dtype), logits.to(self.weight.dtype)
