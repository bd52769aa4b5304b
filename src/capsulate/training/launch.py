"""Starting a run, and going on with one."""

import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from capsulate import console
from capsulate.data import Dataset
from capsulate.errors import CapsulateError
from capsulate.files import csv_text, locked, write_atomically
from capsulate.training.devices import backend_of, routing_backend, thread_count
from capsulate.training.loop import Loop
from capsulate.training.peers import Peers
from capsulate.training.plan import Plan, make_plan
from capsulate.training.presets import recipe_text
from capsulate.training.run import RECIPE_FILE, STATE_FILE, VALIDATION_FILE, Run, create_run
from capsulate.training.state import Progress, State
from capsulate.training.trainer import Trainer
from capsulate.validation import require

_BACKENDS = {"cpu": "the fused CPU kernel", "triton": "the Triton kernel", "reference": "the reference"}


def start(plan: Plan, out: Path | None, peers: Peers) -> Run:
    """Train in a new folder, on the leader's machine."""
    dataset = plan.dataset
    with backend_of(plan.recipe), ExitStack() as held:
        trainer = Trainer(plan, peers)
        state = State(Progress(dataset.fingerprint(), torch.get_num_threads()), plan.model.state_dict())
        same = peers.from_leader(lambda: state.progress.fingerprint) == state.progress.fingerprint
        require(same, "The processes have read different data. Give every machine the same copy.")

        def fill(folder: Path) -> None:
            if dataset.val is not None:
                labels = (dataset.classes[label] for label in dataset.val.labels.tolist())
                rows = [("image", "class"), *zip(dataset.val.names, labels, strict=True)]
                write_atomically(folder / VALIDATION_FILE, csv_text(rows))
            state.write(folder / STATE_FILE)
            write_atomically(folder / RECIPE_FILE, recipe_text(plan.recipe))

        def create() -> Path:
            folder = create_run(out, dataset.name, fill).path
            held.enter_context(locked(folder))
            return folder

        folder = peers.from_leader(create)
        _train(folder, trainer, state)
    return Run(folder)


def resume(
    folder: Path,
    peers: Peers,
    *,
    device: str | None = None,
    data: str | None = None,
    dataset: Dataset | None = None,
) -> Dataset | None:
    """Finish a run. Returns its data, or None if it had already finished. `dataset` saves loading that again."""
    with ExitStack() as held:

        def reopen() -> State | None:
            held.enter_context(locked(folder))
            return None if Run(folder).finished else State.read(folder / STATE_FILE)

        recipe = peers.from_leader(lambda: Run(folder).recipe)
        if (state := peers.from_leader(reopen)) is None:
            return None
        recipe = replace(recipe, device=device or recipe.device, data=data or recipe.data)
        plan = make_plan(recipe, dataset=dataset)
        require(
            plan.dataset.fingerprint() == state.progress.fingerprint,
            f"The images or labels of {recipe.data} have changed since this run began. "
            f"Put them back, or train on the new data with `--from {shlex.quote(str(folder))}`.",
        )
        with backend_of(recipe), thread_count(state.progress.threads):
            _train(folder, Trainer(plan, peers), state)
    return plan.dataset


def check_divergence(run: Run) -> None:
    """Warn of a run that diverged, or raise if it left no model."""
    metrics = run.metrics
    if metrics["stopped"] == "diverged":
        cause = f"Training diverged in epoch {metrics['epochs'] + 1}: its loss or weights are no longer finite."
        if not run.has_model:
            raise CapsulateError(f"{cause} Train again with a lower --learning-rate.")
        console.warn(f"{cause} The model is that of epoch {metrics['chosen_epoch']}. Try a lower --learning-rate.")


def _train(folder: Path, trainer: Trainer, state: State) -> None:
    recipe, dataset = trainer.plan.recipe, trainer.plan.dataset
    counts = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
    shape = "×".join(map(str, dataset.preprocessing.input_shape))
    console.notify(f"{dataset.name}: {counts}; {len(dataset.classes)} classes; input {shape}")
    name = " ".join(filter(None, [recipe.model, recipe.variant, ",".join(map(str, recipe.iterations or ()))]))
    routing = f", routing on {_BACKENDS[routing_backend(recipe, trainer.device)]}" if recipe.iterations else ""
    console.notify(f"{name}: {trainer.model.parameter_count():,} parameters on {trainer.device}{routing}")
    console.notify(f"Writing {folder}" + (f", from step {state.progress.step:,}" if state.progress.step else ""))
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            Loop(folder, trainer, state).run()
    except KeyboardInterrupt:
        console.notify(f"Stopped, and saved. Go on with: capsulate resume {shlex.quote(str(folder))}")
        raise
