"""Those who are told of each epoch: a program's own functions, and TensorBoard."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from capsulate.training.state import Epoch
from capsulate.validation import require

Callback = Callable[[Epoch], object]

TENSORBOARD_FOLDER = "tensorboard"


def checked(callbacks: Callback | Iterable[Callback]) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    require(all(map(callable, listed)), "callbacks is a list of functions, each of which takes an epoch's figures.")
    return listed


def asks_to_stop(callbacks: Iterable[Callback], epoch: Epoch) -> bool:
    """Call every callback. Only a plain True stops, so that what a logger happens to return cannot end a run."""
    answers = [callback(epoch) for callback in callbacks]
    return any(answer is True or answer is np.True_ for answer in answers)


def require_tensorboard() -> None:
    require(find_spec("tensorboard"), "--tensorboard needs the tensorboard extra: pip install tensorboard")


def to_tensorboard(folder: Path) -> Callback:
    def write(epoch: Epoch) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A kill can make a run repeat an epoch, which then replaces the first.
        with SummaryWriter(folder / TENSORBOARD_FOLDER, purge_step=epoch.epoch) as writer:
            for name, value in epoch._asdict().items():
                if name != "epoch" and value is not None:
                    writer.add_scalar(name, value, epoch.epoch)

    return write
