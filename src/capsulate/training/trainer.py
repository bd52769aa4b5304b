"""A model, its optimiser and its data on one device: a step of training, and scoring a split."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from capsulate.data import Split
from capsulate.errors import CapsulateError
from capsulate.inference.classifier import infer_logits
from capsulate.models import Model
from capsulate.training.budget import require_room_for_step
from capsulate.training.devices import choose_device
from capsulate.training.optimizers import optimizers_for, set_rate
from capsulate.training.peers import Peers
from capsulate.training.plan import Plan
from capsulate.training.state import State
from capsulate.validation import require

_ORDER, _AUGMENTATION, _DROPOUT = range(3)


class Loss(nn.Module):
    """DistributedDataParallel and torch.compile see only `forward`, so here it is the loss."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor, epoch: Tensor) -> Tensor:
        return self.model.loss(images, labels, epoch)


class Trainer:
    """Nothing in a step waits for the device. Build and use it inside `backend_of(plan.recipe)`."""

    def __init__(self, plan: Plan, peers: Peers) -> None:
        recipe, train = plan.recipe, plan.dataset.train
        assert recipe.epochs and recipe.batch_size
        self.plan, self.peers, self.device = plan, peers, choose_device(recipe)
        self.steps_per_epoch = math.ceil(len(train) / recipe.batch_size)
        self.steps = recipe.epochs * self.steps_per_epoch
        smallest_batch = len(train) // self.steps_per_epoch
        require(smallest_batch >= peers.size, f"{peers.size} processes cannot share a batch of {smallest_batch}.")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.model = plan.model.to(self.device)
        require_room_for_step(self.model, math.ceil(min(recipe.batch_size, len(train)) / peers.size))

        self.images, self.labels = train.images.to(self.device), train.labels.to(self.device)
        self.generator = torch.Generator(self.device)
        self.parameters = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        self.optimizers = optimizers_for(recipe, self.model)
        norms = (each for each in self.model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm))
        self.momenta = {norm: norm.momentum for norm in norms if norm.momentum and not recipe.compile}
        self.loss: Callable[..., Tensor] = peers.synchronized(Loss(self.model))
        if recipe.compile:
            self.loss = torch.compile(self.loss, dynamic=False, mode="reduce-overhead" if self.images.is_cuda else None)

    def _seed(self, *purpose: int) -> int:
        return int(np.random.SeedSequence([self.plan.recipe.seed, *purpose]).generate_state(1)[0])

    def batches(self, epoch: int) -> tuple[Tensor, ...]:
        """Indices of training images, in batches that differ by at most one, so that the last is not tiny."""
        generator, labels = torch.Generator().manual_seed(self._seed(_ORDER, epoch)), self.plan.dataset.train.labels
        if self.plan.recipe.balance:
            order = torch.multinomial(1 / labels.bincount()[labels], len(labels), True, generator=generator)
        else:
            order = torch.randperm(len(labels), generator=generator)
        return order.to(self.device).tensor_split(self.steps_per_epoch)

    def learn(self, batch: Tensor, step: int, rate: float) -> Tensor:
        """One update. Returns the summed loss of this process's share of the batch."""
        self.generator.manual_seed(self._seed(_AUGMENTATION, step))
        torch.default_generator.manual_seed(self._seed(_DROPOUT, step, self.peers.rank))
        images = self.plan.recipe.augment(self.images[batch], self.plan.dataset.preprocessing, self.generator)
        images, labels = self.peers.share(images).contiguous(), self.peers.share(self.labels[batch]).contiguous()
        for norm, momentum in self.momenta.items():
            # A plain mean at first, so that a short run's statistics keep nothing of their arbitrary start.
            norm.momentum = max(momentum, 1 / (step + 1))
        for optimizer in self.optimizers:
            optimizer.zero_grad()
            set_rate(optimizer, rate)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.plan.recipe.precision == "bfloat16"):
            loss = self.loss(images, labels, images.new_full((), step // self.steps_per_epoch)) * len(labels)
        # Gradients are averaged over processes, whose shares may differ in size.
        (loss * (self.peers.size / len(batch))).backward()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach().float()

    def logits(self, split: Split) -> Tensor:
        """[N, classes], each image scored by one process."""
        self.peers.adopt_buffers(self.model)
        share = infer_logits(self.model, self.peers.share(split.images), self.plan.dataset.preprocessing)
        return self.peers.gather(share, len(split))

    def is_finite(self) -> bool:
        tensors = [*self.model.state_dict().values(), *self._moments().values()]
        return bool(torch.stack([tensor.isfinite().all().to(self.device) for tensor in tensors]).all())

    def _moments(self) -> dict[str, Tensor]:
        known = {parameter: moments for each in self.optimizers for parameter, moments in each.state.items()}
        return {
            f"{moment}/{name}": tensor
            for name, parameter in self.parameters.items()
            for moment, tensor in known.get(parameter, {}).items()
        }

    def store(self, state: State) -> None:
        state.weights, state.optimizer = self.model.state_dict(), self._moments()

    def restore(self, state: State) -> None:
        owners = {weight: each for each in self.optimizers for group in each.param_groups for weight in group["params"]}
        try:
            self.model.load_state_dict(state.weights)
            for key, tensor in state.optimizer.items():
                moment, _, name = key.partition("/")
                parameter = self.parameters[name]
                # The fused optimiser reads moments in the memory order of their parameter.
                like = torch.empty_like(parameter) if tensor.ndim else parameter.new_empty((), dtype=tensor.dtype)
                owners[parameter].state[parameter][moment] = like.copy_(tensor)
        except (KeyError, RuntimeError) as error:
            raise CapsulateError("The run's state does not fit its recipe. Undo any edit of recipe.toml.") from error
