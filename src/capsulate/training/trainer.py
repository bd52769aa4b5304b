"""A model, its optimiser and its data on one device: a step of training, and scoring a split."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from capsulate.data import Split
from capsulate.errors import CapsulateError
from capsulate.inference.scoring import ModelOutput
from capsulate.models import Model
from capsulate.training.budget import require_room_for_step
from capsulate.training.devices import autocast, choose_device, seed_generators
from capsulate.training.distributed import Distributed
from capsulate.training.loaders import FeatureLoader, ImageLoader
from capsulate.training.modes import frozen_modules, norms_of
from capsulate.training.optimizers import Muon, optimizers_for, set_rate
from capsulate.training.plan import Plan
from capsulate.training.state import Progress, State
from capsulate.validation import require

_ORDER, _AUGMENTATION, _DROPOUT = range(3)
FROZEN_SHARE = 2 / 3


class Loss(nn.Module):
    """DistributedDataParallel and torch.compile see only `forward`, so here it is the loss."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor, epoch: Tensor) -> Tensor:
        return self.model.loss(images, labels, epoch)


class Trainer:
    """Nothing in a step waits for the device. Build and use it inside `backend_of(plan.recipe)`."""

    def __init__(self, plan: Plan, peers: Distributed) -> None:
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

        self.labels = train.labels.to(self.device)
        # Only a frozen backbone's features are needed on the device, and `prepare` brings those.
        is_frozen = recipe.backbone and not recipe.finetune
        self.images = ImageLoader(plan, torch.device("cpu") if is_frozen else self.device, peers)
        self.feed: ImageLoader | FeatureLoader = self.images
        self.generator = torch.Generator(self.device)
        self.parameters = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        self.optimizers = optimizers_for(recipe, self.model)
        self.momenta: dict[Any, float] = {}  # of the BatchNorms that began without statistics
        rests = not recipe.trunk_rate_factor and (recipe.start_from or recipe.trunk == "backbone")
        self.frozen = frozen_modules(self.model, self.model.trunk_parameters() if rests else ())
        self.loss: Callable[..., Tensor] = peers.synchronized(Loss(self.model), idle_parameters=recipe.finetune)
        if recipe.compile:
            self.loss = torch.compile(self.loss, dynamic=False, mode="reduce-overhead" if self.labels.is_cuda else None)

    def _seed(self, *purpose: int) -> int:
        return int(np.random.SeedSequence([self.plan.recipe.seed, *purpose]).generate_state(1)[0])

    def batches(self, epoch: int) -> tuple[Tensor, ...]:
        """Indices of training images, in batches that differ by at most one, so that the last is not tiny."""
        generator, train = torch.Generator().manual_seed(self._seed(_ORDER, epoch)), self.plan.dataset.train
        if self.plan.recipe.balance:
            order = torch.multinomial(train.sample_weights(), len(train), True, generator=generator)
        else:
            order = torch.randperm(len(train), generator=generator)
        return order.to(self.device).tensor_split(self.steps_per_epoch)

    def prepare(self, progress: Progress, folder: Path) -> None:
        """Run a pretrained backbone over the data, keep its features under `folder`, and solve its probe."""
        if self.plan.recipe.backbone and not (progress.solved and self._tunes(progress)):
            self.feed = features = FeatureLoader(self.plan, folder, self.peers)
            if not progress.solved:
                features.solve_probe()
                progress.solved = True
                self.peers.broadcast(self.model.get_submodule("probe").parameters())

    def _tunes(self, progress: Progress) -> bool:
        """Whether the backbone learns in this epoch. It waits for the head, whose first gradients would harm it."""
        recipe, done = self.plan.recipe, progress.history
        late = recipe.minutes and done and done[-1].seconds >= FROZEN_SHARE * 60 * recipe.minutes
        return recipe.finetune and bool(late or len(done) >= int(FROZEN_SHARE * (recipe.epochs or 0)))

    def begin_epoch(self, progress: Progress) -> None:
        if self._tunes(progress):
            self.feed = self.images
        self.model.train()
        for module in self.frozen:
            module.eval()

    def compile_now(self, progress: Progress) -> None:
        """A pass for each size of batch that changes nothing, so that compiling does not count as training."""
        self.begin_epoch(progress)
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        for batch in {len(batch): batch for batch in self.batches(0)}.values():
            self.forward_backward(batch, 0)
        for buffer, before in buffers:
            buffer.copy_(before)

    def train_step(self, batch: Tensor, step: int, rate: float) -> Tensor:
        """One update. Returns the summed loss of this process's share of the batch."""
        for norm, momentum in self.momenta.items():
            # A plain mean at first, so that a short run's statistics keep nothing of their arbitrary start.
            norm.momentum = max(momentum, 1 / (step + 1))
        loss = self.forward_backward(batch, step)
        for optimizer in self.optimizers:
            set_rate(optimizer, rate)
            optimizer.step()
        return loss

    def forward_backward(self, batch: Tensor, step: int) -> Tensor:
        self.generator.manual_seed(self._seed(_AUGMENTATION, step))
        seed_generators(self.device, self._seed(_DROPOUT, step, self.peers.rank))
        images, labels = self.feed.batch(batch, self.generator).contiguous(), self.labels[batch[self.peers.own]]
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        with autocast(self.plan.recipe, self.device):
            loss = self.loss(images, labels, images.new_full((), step // self.steps_per_epoch)) * len(labels)
        # Gradients are averaged over processes, whose shares may differ in size.
        (loss * (self.peers.size / len(batch))).backward()
        return loss.detach().float()

    def evidence(self, split: Split) -> ModelOutput:
        """Each image is scored by one process."""
        self.peers.broadcast(self.model.buffers())  # BatchNorm's statistics, so that all score the model which is saved
        return ModelOutput(*(self.peers.gather(each, len(split)) for each in self.feed.evidence(split)))

    def is_finite(self) -> bool:
        tensors = [*self.parameters.values(), *self.model.buffers(), *self._moments().values()]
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
        norms = (norm for name, norm in norms_of(self.model).items() if name not in state.progress.pretrained_norms)
        self.momenta = {norm: norm.momentum for norm in norms if norm.momentum and not self.plan.recipe.compile}
        owners = {weight: each for each in self.optimizers for group in each.param_groups for weight in group["params"]}
        try:
            self.model.load_state_dict(state.weights)
            for key, tensor in state.optimizer.items():
                moment, _, name = key.partition("/")
                parameter = self.parameters[name]
                if isinstance(owners[parameter], Muon) != (moment == "momentum"):
                    raise KeyError("optimizer")
                # The fused optimiser reads moments in the memory order of their parameter.
                like = torch.empty_like(parameter) if tensor.ndim else parameter.new_empty((), dtype=tensor.dtype)
                owners[parameter].state[parameter][moment] = like.copy_(tensor)
        except (KeyError, RuntimeError) as error:
            raise CapsulateError(
                "The run's state has another architecture or optimizer. Undo any edit of recipe.toml."
            ) from error
