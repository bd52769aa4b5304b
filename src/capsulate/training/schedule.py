"""The learning rate and the stopping rule, as functions of the step and the history, so they need no state."""

import math
from collections.abc import Sequence

from capsulate.options.recipe import Recipe


def planned_steps(recipe: Recipe, step: int, seconds: float, most: int) -> int:
    """Of the whole run: those of its epochs, or as many as fit into its minutes at the pace so far."""
    if not (recipe.minutes and seconds):
        return most
    return min(most, math.ceil(step * 60 * recipe.minutes / seconds))


def rate_factor(recipe: Recipe, step: int, steps_per_epoch: int, steps: int) -> float:
    """For step 0 to `steps` − 1, before any plateau."""
    rising = round(recipe.warmup * steps)
    if step < rising:
        factor = (step + 1) / rising
    else:
        factor = (steps - step) / (steps - rising) if recipe.schedule == "linear" else 1.0
    decayed = recipe.decay ** (step // (recipe.decay_steps or steps_per_epoch))
    passed = sum(step >= epoch * steps_per_epoch for epoch in recipe.milestones or ())
    return factor * max(decayed, min(1, recipe.least_rate / recipe.learning_rate)) * 0.1**passed


def epochs_without_gain(accuracies: Sequence[float]) -> list[int]:
    """After each epoch, how many have passed since the best so far."""
    waits, best = [0], -1.0
    for accuracy in accuracies:
        waits.append(0 if accuracy > best else waits[-1] + 1)
        best = max(best, accuracy)
    return waits[1:]


def plateau_factor(recipe: Recipe, accuracies: Sequence[float]) -> float:
    if not recipe.plateau:
        return 1.0
    return 0.1 ** sum(wait > 0 and wait % recipe.plateau == 0 for wait in epochs_without_gain(accuracies))


def out_of_patience(recipe: Recipe, accuracies: Sequence[float]) -> bool:
    return bool(recipe.patience and accuracies) and epochs_without_gain(accuracies)[-1] >= recipe.patience
