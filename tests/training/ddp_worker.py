"""What each process of test_processes.py runs: `gradients DATA`, or `dying|skewed|leaving` and a command."""

import os
import signal
import sys
import weakref

import torch
from toys import SMALL, planned, tick_with_steps

from capsulate.cli import main
from capsulate.training.distributed import Distributed, joined, restarts
from capsulate.training.trainer import Trainer


def gradients(data, distributed):
    """By model, after two steps on uneven shares with BatchNorm frozen. A lost gradient stops the second."""
    found = {}
    cases = {
        "normalized": ("matrix", {}),
        "hasani": ("matrix", {"variant": "hasani"}),
        "vector": ("residual-capsnet", {}),
    }
    for label, (name, options) in cases.items():
        trainer = Trainer(
            planned(data, model=name, rotate=10, **SMALL[name], **options),
            distributed,
        )
        trainer.model.eval()
        for step in range(2):
            trainer.train_step(torch.arange(step, step + 7), step, 0.0)
        found[label] = {key: each.grad for key, each in trainer.parameters.items()}
        found[label]["logits"] = trainer.infer(trainer.plan.dataset.test).logits
    return found


def die_once():
    learn = Trainer.train_step

    def dying(trainer, batch, step, rate):
        if (trainer.distributed.rank, step, restarts()) == (1, 12, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        return learn(trainer, batch, step, rate)

    Trainer.train_step = dying


def count_groups_left(arguments):
    groups, destroy = weakref.WeakSet(), torch.distributed.destroy_process_group

    def watched():
        groups.add(torch.distributed.group.WORLD)
        print(f"{len(groups)} in use")
        destroy()

    torch.distributed.destroy_process_group = watched
    try:
        main(arguments)
    finally:
        print(f"{len(groups)} left")


if __name__ == "__main__":
    if sys.argv[1] == "leaving":
        count_groups_left(sys.argv[2:])
    if sys.argv[1] == "skewed":
        tick_with_steps(setattr, seconds=1 + 2 * int(os.environ["RANK"]))
        main(sys.argv[2:])
    if sys.argv[1] == "dying":
        if os.environ["RANK"] == "0":  # as on a machine that has lost no worker of its own
            os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
        die_once()
        main(sys.argv[2:])
    with joined() as distributed:
        results = gradients(sys.argv[2], distributed)
        torch.save({"distributed": results, "alone": gradients(sys.argv[2], Distributed())}, f"{distributed.rank}.pt")
