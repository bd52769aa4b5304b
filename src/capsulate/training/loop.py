"""The training loop: epochs, validation, saving, and the one score on the test split."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from threading import Event
from typing import Any

import torch

from capsulate import console
from capsulate.evaluation import Predictions
from capsulate.files import write_json
from capsulate.inference.familiarity import Familiarity
from capsulate.inference.model_file import MODEL_FILE, Contents, write_model
from capsulate.inference.scoring import ModelOutput
from capsulate.inference.tasks import is_right, stored_task, task_type
from capsulate.training.callbacks import Callback, asks_to_stop, to_tensorboard
from capsulate.training.devices import routing_backend
from capsulate.training.interrupts import deferred_interrupts
from capsulate.training.predictions_file import write_predictions
from capsulate.training.run import METRICS_FILE, METRICS_FORMAT, STATE_FILE, write_history
from capsulate.training.schedule import out_of_patience, planned_steps, plateau_factor, rate_factor
from capsulate.training.scoring import IMAGES_TO_FIT_ON, answers_on, figures_of, fit_familiarity, warn_of_collapse
from capsulate.training.state import Epoch, State
from capsulate.training.trainer import Trainer

SECONDS_BETWEEN_SAVES = 60
_SLOW_TO_SAVE = 20_000_000  # parameters, as of a backbone, under which an epoch of the head is quicker than a save
_STEPS_BETWEEN_CHECKS = 50  # on a GPU or among peers, where a check makes everything wait


class _Diverged(Exception):
    pass


class Loop:
    def __init__(self, folder: Path, trainer: Trainer, state: State, callbacks: Sequence[Callback] = ()) -> None:
        self.folder, self.trainer, self.state, self.progress = folder, trainer, state, state.progress
        self.recipe, self.dataset, self.peers = trainer.plan.recipe, trainer.plan.dataset, trainer.peers
        self.saved_at, self.saved_epoch = time.monotonic(), self.progress.chosen_epoch
        self.held_out = self.dataset.val or self.dataset.train.at_most(IMAGES_TO_FIT_ON)  # or the next best
        self.chosen_evidence: ModelOutput | None = None  # on those, if this process saw the chosen epoch
        self.familiarity: Familiarity | None = None
        self.answers: dict[str, Predictions] = {}
        self.callbacks = [to_tensorboard(folder)] * self.recipe.tensorboard + list(callbacks)
        self.is_large = trainer.model.parameter_count() > _SLOW_TO_SAVE

    def run(self, features: Path) -> None:
        """Train from wherever the state stands, and write metrics.json last. A backbone's `features` go under there."""
        self.trainer.restore(self.state)
        self.trainer.prepare(self.progress, features)
        if self.recipe.compile:
            self.trainer.compile_now(self.progress)
        self.saved_at = time.monotonic()
        stopped = None
        with deferred_interrupts() as interrupt:
            try:
                while self._unfinished():
                    if out_of_patience(self.recipe, self.progress.accuracies):
                        stopped = "patience"
                        console.notify(f"No gain in {self.recipe.patience} epochs, so training stops here.")
                        break
                    self._end_epoch(*self._train_epoch(interrupt))
                    if self.peers.from_leader(self._is_asked_to_stop):
                        stopped = "callback"
                        break
            except _Diverged:
                stopped = "diverged"
        if interrupt.is_set() and self.peers.size == 1:
            if stopped != "diverged":
                self._save()
            raise KeyboardInterrupt
        metrics = self._final_metrics(stopped or ("minutes" if self.progress.step < self.trainer.steps else "epochs"))
        self.peers.from_leader(lambda: self._finish(metrics))

    def _is_asked_to_stop(self) -> bool:
        return asks_to_stop(self.callbacks, self.progress.history[-1])

    def _planned_steps(self) -> int:
        return planned_steps(self.recipe, self.progress.step, self.progress.seconds, self.trainer.steps)

    def _unfinished(self) -> bool:
        """A step short of the history's epochs means that the clock cut the last one."""
        step, recorded = self.progress.step, len(self.progress.history) * self.trainer.steps_per_epoch
        return recorded <= step < self._planned_steps()

    def _train_epoch(self, interrupt: Event) -> tuple[float, int]:
        """What remains of the epoch. Returns its last learning rate, and the number of its images."""
        trainer, progress = self.trainer, self.progress
        epoch, done = divmod(progress.step, trainer.steps_per_epoch)
        peak = self.recipe.learning_rate * plateau_factor(self.recipe, progress.accuracies)
        between_checks = 1 if trainer.device.type == "cpu" and self.peers.size == 1 else _STEPS_BETWEEN_CHECKS
        batches, steps = trainer.batches(epoch), self._planned_steps()
        trainer.begin_epoch(progress)
        with console.progress(self._title(epoch + 1), self._planned_steps, progress.step) as advance:
            while done < len(batches) and progress.step < steps:
                # Before the steps, so that a saved state always has some of its epoch left.
                self._save_if_due(interrupt)
                losses, since = [], time.monotonic()
                for batch in batches[done : done + min(between_checks, steps - progress.step)]:
                    rate = peak * rate_factor(self.recipe, progress.step, trainer.steps_per_epoch, steps)
                    losses.append(trainer.train_step(batch, progress.step, rate))
                    progress.step += 1
                self._log_loss(losses, since)
                done, steps = done + len(losses), self._planned_steps()
                advance(len(losses))
        return rate, sum(map(len, batches[:done]))

    def _title(self, epoch: int) -> str:
        return f"Epoch {epoch}" if self.recipe.minutes else f"Epoch {epoch}/{self.recipe.epochs}"

    def _log_loss(self, losses: list[torch.Tensor], since: float) -> None:
        self.progress.loss_sum += self.peers.all_reduce(torch.stack(losses).sum()).item()
        # The mean, so that every process plans the same number of steps.
        self.progress.seconds += self.peers.all_reduce(torch.tensor(time.monotonic() - since)).item() / self.peers.size
        if not math.isfinite(self.progress.loss_sum):
            raise _Diverged

    def _save_if_due(self, interrupt: Event) -> None:
        asked = torch.tensor([interrupt.is_set(), self._is_save_due()], dtype=torch.int32)
        stop, save = self.peers.all_reduce(asked).tolist()
        if stop or save:
            self._require_finite()
            self.peers.from_leader(self._save)
            self.saved_at = time.monotonic()
        if stop:
            raise KeyboardInterrupt

    def _require_finite(self) -> None:
        if self.peers.all_reduce(torch.tensor(int(not self.trainer.is_finite()))):
            raise _Diverged

    def _end_epoch(self, rate: float, images: int) -> None:
        progress, validation = self.progress, self.dataset.val
        split, evidence = self.held_out, self.trainer.evidence(self.held_out)
        logits = evidence.logits
        self._require_finite()
        if not logits.isfinite().all():
            raise _Diverged
        task, temperature = task_type(split.labels).fitted(logits, split.labels)
        decided = task.decide(task.probabilities(logits.double(), temperature))
        accuracy = is_right(decided, split.labels).sum().item() / len(split) if validation else None
        number, loss = len(progress.history) + 1, progress.loss_sum / images
        # Of equal epochs the later one has learnt at a lower rate, and is the safer choice.
        if accuracy is None or self.recipe.keep == "last" or accuracy >= max(progress.accuracies, default=0):
            self.state.best = {name: tensor.clone() for name, tensor in self.trainer.model.state_dict().items()}
            progress.chosen_epoch, progress.temperature, progress.task = number, temperature, asdict(task)
            self.chosen_evidence = evidence
        progress.history.append(Epoch(number, loss, accuracy, rate, round(progress.seconds, 3)))
        progress.loss_sum = 0.0
        self.peers.from_leader(lambda: write_history(self.folder, progress.history))
        if not self.is_large or self.peers.from_leader(self._is_save_due):
            self.peers.from_leader(self._save)
            self.saved_at = time.monotonic()
        score = "" if accuracy is None else f", validation accuracy {accuracy:.2%}"
        console.notify(f"{self._title(number)}: loss {loss:.4f}{score}, {console.duration(progress.seconds)}")

    def _is_save_due(self) -> bool:
        return time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES

    def _save(self) -> None:
        """The state goes last. A kill before it repeats some steps, and writes the same files again."""
        if self.saved_epoch != self.progress.chosen_epoch:
            self._save_model()
        self._save_state()

    def _save_state(self) -> None:
        self.trainer.store(self.state)
        self.state.write(self.folder / STATE_FILE)

    def _save_model(self) -> None:
        model, dataset, progress = self.trainer.model, self.dataset, self.progress
        fitted = progress.temperature, self.familiarity, self.recipe.reading(), stored_task(progress.task)
        contents = Contents(model, dataset.classes, dataset.preprocessing, *fitted)
        write_model(self.folder / MODEL_FILE, contents, self.state.best)
        self.saved_epoch = progress.chosen_epoch

    def _judge_chosen_epoch(self) -> dict[str, float | None]:
        trainer, dataset, temperature = self.trainer, self.dataset, self.progress.temperature
        trainer.model.load_state_dict(self.state.best)
        if self.recipe.finetune:  # the features may be those of another epoch's backbone
            trainer.feed, self.chosen_evidence = trainer.images, None
        evidence, task = self.chosen_evidence or trainer.evidence(self.held_out), stored_task(self.progress.task)
        if not task.multilabel:
            self.familiarity = fit_familiarity(trainer, evidence, temperature)
        warn_of_collapse(held_out := answers_on(self.held_out, dataset.classes, evidence, task, temperature))
        self.answers = {"val": held_out} if dataset.val else {}
        if test := dataset.test:
            self.answers["test"] = answers_on(test, dataset.classes, trainer.evidence(test), task, temperature)
        return {key: value for pair in self.answers.items() for key, value in figures_of(*pair, dataset).items()}

    def _final_metrics(self, stopped: str) -> dict[str, Any]:
        progress, trainer = self.progress, self.trainer
        return {
            "format": METRICS_FORMAT,
            **dict.fromkeys(["val_accuracy", "val_balanced_accuracy", "test_accuracy", "test_balanced_accuracy"]),
            **(self._judge_chosen_epoch() if self.state.best else {}),
            "duplicates": {name: len(self.dataset.copies.leaked(name)) for name in ("val", "test")},
            "parameters": trainer.model.parameter_count(),
            "epochs": len(progress.history),
            "chosen_epoch": progress.chosen_epoch or None,
            "stopped": stopped,
            "train_seconds": round(progress.seconds, 3),
            "images": {name: len(split) for name, split in self.dataset.splits.items()},
            "backend": routing_backend(self.recipe, trainer.device),
            "device": trainer.device.type,
            "threads": torch.get_num_threads(),
            "processes": self.peers.size,
        }

    def _finish(self, metrics: dict[str, Any]) -> None:
        if self.state.best:
            self._save_model()
        if self.answers:
            write_predictions(self.folder, self.answers)
        write_history(self.folder, self.progress.history)
        write_json(self.folder / METRICS_FILE, metrics)
        if self.is_large:
            (self.folder / STATE_FILE).unlink()
