"""Starting a run, and going on with one."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from capsulate import console
from capsulate.data import Dataset
from capsulate.data.readers.given import keep_given
from capsulate.data.readers.sources import require_in_place
from capsulate.errors import CapsulateError
from capsulate.files import csv_text, locked, write_atomically
from capsulate.options.data import of_a_run
from capsulate.options.declaration import names_in
from capsulate.training.callbacks import Callback
from capsulate.training.devices import backend_of, routing_backend, thread_count, training_on
from capsulate.training.distributed import Distributed
from capsulate.training.feature_file import discard_features
from capsulate.training.loop import Loop
from capsulate.training.modes import has_statistics, norms_of
from capsulate.training.parsing import read_settings
from capsulate.training.plan import Plan, make_plan
from capsulate.training.presets import recipe_text
from capsulate.training.recipe import Recipe
from capsulate.training.run import (
    DUPLICATES_FILE,
    RECIPE_FILE,
    STATE_FILE,
    VALIDATION_FILE,
    Run,
    create_run,
    validation_text,
)
from capsulate.training.state import Progress, State
from capsulate.training.trainer import Trainer
from capsulate.validation import require

_BACKENDS = {"cpu": "the fused CPU kernel", "triton": "the Triton kernel", "reference": "the reference"}


def start(
    plan: Plan, out: Path | None, peers: Distributed, shared: Path | None = None, callbacks: Sequence[Callback] = ()
) -> Run:
    """Train in a new folder, on the leader's machine. Runs keep a backbone's features together in `shared`."""
    dataset = plan.dataset
    with backend_of(plan.recipe), ExitStack() as held:
        trainer = Trainer(plan, peers)
        progress = Progress(dataset.fingerprint(), torch.get_num_threads(), recipe=plan.recipe.given())
        progress.pretrained_norms = [name for name, norm in norms_of(plan.model).items() if has_statistics(norm)]
        progress.backbone = plan.recipe.architecture.get("backbone_description")
        state = State(progress, plan.model.state_dict())
        same = peers.from_leader(lambda: state.progress.fingerprint) == state.progress.fingerprint
        require(same, "The processes have read different data. Give every machine the same copy.")

        def fill(folder: Path) -> None:
            if dataset.val is not None:
                write_atomically(folder / VALIDATION_FILE, validation_text(dataset))
            if dataset.copies.sets:
                write_atomically(folder / DUPLICATES_FILE, csv_text(dataset.copies.csv_rows()))
            keep_given(dataset.source, shared or folder)
            state.write(folder / STATE_FILE)
            write_atomically(folder / RECIPE_FILE, recipe_text(plan.recipe))

        def create() -> Path:
            folder = create_run(out, dataset.name, fill).path
            held.enter_context(locked(folder))
            return folder

        folder = peers.from_leader(create)
        _train(folder, trainer, state, shared, callbacks)
    return Run(folder)


def resume(
    folder: Path,
    peers: Distributed,
    *,
    device: str | None = None,
    data: str | None = None,
    dataset: Dataset | None = None,
    shared: Path | None = None,
    callbacks: Sequence[Callback] = (),
) -> Dataset | None:
    """Finish a run. Returns its data, or None if it had already finished. `dataset` saves loading that again."""
    with ExitStack() as held:

        def reopen() -> State | None:
            held.enter_context(locked(folder))
            return None if Run(folder).finished else State.read(folder / STATE_FILE)

        stored = peers.from_leader(lambda: Run(folder).recipe)
        if (state := peers.from_leader(reopen)) is None:
            return None
        _require_unedited(folder, stored, state.progress)
        recipe = replace(stored, device=device or stored.device, data=data or stored.data)
        if dataset is None and data is None:
            require_in_place(recipe.data)
        plan = make_plan(recipe.described(state.progress.backbone), dataset=dataset)
        require(
            plan.dataset.fingerprint() == state.progress.fingerprint,
            f"The images or labels of {recipe.data} have changed since this run began. "
            f"Put them back, or train on the new data with `--from {console.quoted(folder)}`.",
        )
        if plan.dataset.source != stored.data:
            moved = recipe_text(replace(stored, data=plan.dataset.source))
            peers.from_leader(lambda: keep_given(plan.dataset.source, shared or folder))
            peers.from_leader(lambda: write_atomically(folder / RECIPE_FILE, moved))
        with backend_of(recipe), thread_count(state.progress.threads):
            trainer = Trainer(plan, peers)
            # For format 1, whose state does not hold the recipe.
            fits = recipe.minutes or state.progress.step // trainer.steps_per_epoch == len(state.progress.history)
            require(fits, f"The run began with another batch_size. Undo that edit of {folder / RECIPE_FILE}.")
            state.progress.recipe = stored.given()
            _train(folder, trainer, state, shared, callbacks)
    return plan.dataset


def _require_unedited(folder: Path, recipe: Recipe, progress: Progress) -> None:
    """Only the place of the data and the machine may change under a run."""
    now, file = recipe.given(), folder / RECIPE_FILE
    began = now if progress.recipe is None else Recipe.of(of_a_run(read_settings(progress.recipe), folder)).given()
    changes = [
        f"{key} was {began.get(key, 'unset')} and is {now.get(key, 'unset')}"
        for key in began | now
        if began.get(key) != now.get(key) and key not in ("data", *names_in("Machine"))
    ]
    require(
        not changes,
        f"{file} has changed since the run began: {'; '.join(changes)}. "
        f"Undo that, or train with other settings `--from {console.quoted(folder)}`.",
    )
    require(recipe.epochs and recipe.batch_size, f"{file} has lost its epochs or batch_size. Restore it.")


def check_divergence(run: Run) -> None:
    """Warn of a run that diverged, or raise if it left no model."""
    metrics = run.metrics
    if metrics["stopped"] == "diverged":
        cause = f"Training diverged in epoch {metrics['epochs'] + 1}: its loss or weights are no longer finite."
        if not run.has_model:
            raise CapsulateError(f"{cause} Train again with a lower --learning-rate.")
        console.warn(f"{cause} The model is that of epoch {metrics['chosen_epoch']}. Try a lower --learning-rate.")


def _train(folder: Path, trainer: Trainer, state: State, shared: Path | None, callbacks: Sequence[Callback]) -> None:
    recipe, dataset = trainer.plan.recipe, trainer.plan.dataset
    counts = ", ".join(f"{len(split):,} {name}" for name, split in dataset.splits.items())
    shape = "×".join(map(str, dataset.preprocessing.input_shape))
    console.notify(f"{dataset.name}: {counts}; {len(dataset.classes)} classes; input {shape}")
    if leaks := dataset.leaks():
        console.warn(f"{leaks} {folder / DUPLICATES_FILE} lists every pair.")
    name = " ".join(filter(None, [recipe.model, recipe.variant, ",".join(map(str, recipe.iterations or ()))]))
    routing = f", routing on {_BACKENDS[routing_backend(recipe, trainer.device)]}" if recipe.iterations else ""
    trained = sum(each.numel() for each in trainer.parameters.values())
    frozen = f", {trained:,} of them trained," * (trained < trainer.model.parameter_count())
    console.notify(f"{name}: {trainer.model.parameter_count():,} parameters{frozen} on {trainer.device}{routing}")
    console.notify(f"Writing {folder}" + (f", from step {state.progress.step:,}" if state.progress.step else ""))
    try:
        with training_on(trainer.device), ExitStack() as held:
            own = folder if trainer.peers.is_main else Path(held.enter_context(TemporaryDirectory()))
            Loop(folder, trainer, state, callbacks).run(shared or own)
            trainer.feed = trainer.images  # Windows keeps a file that is still mapped
            discard_features(own)
    except KeyboardInterrupt:
        console.notify(f"Stopped, and saved. Go on with: capsulate resume {console.quoted(folder)}")
        raise
