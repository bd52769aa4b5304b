"""From a sweep's schedules, variants and seeds to the recipe of each run."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from capsulate.nn.routing import routing_for
from capsulate.sweeps.configuration import CONTROLS, configuration_name
from capsulate.training.parsing import read_settings
from capsulate.training.presets import compose
from capsulate.training.recipe import Recipe
from capsulate.validation import require

MOST_RUNS = 5_000

Schedule = str | int | Sequence[int]


def configurations(
    base: Recipe, schedules: Iterable[Schedule], up_to: int | None, variants: Iterable[str], controls: bool
) -> dict[str, Recipe]:
    """By name, each checked and each once."""
    require(base.model not in CONTROLS, f"The {base.model} model has no routing to sweep. It joins as a control.")
    require(not (controls and base.start_from), "A control cannot start from a capsule model. Add --no-controls.")
    schedules, own = list[Any](schedules), getattr(base.options(), "iterations", ())
    require(own or up_to is None, f"The {base.model} model has no iterations. Leave out --max-iterations.")
    if up_to is not None:
        require(up_to >= 1, f"max_iterations must be at least 1, not {up_to}.")
        require(up_to ** len(own) <= MOST_RUNS, f"That makes over {MOST_RUNS:,} schedules. Lower --max-iterations.")
        schedules += itertools.product(range(1, up_to + 1), repeat=len(own))

    def changed(**changes: Any) -> Recipe:
        return compose(base.given(), read_settings(changes)).described(base.architecture.get("backbone_description"))

    schedules = schedules or [own or None]
    first: Any = changed(iterations=schedules[0]).options()
    ones = (1,) * len(first.iterations) if own else None
    schedules += [ones] * controls
    recipes = []
    for variant in list(variants) or [base.variant]:
        iterates = not variant or routing_for(variant).takes_iterations
        for schedule in schedules if iterates else [ones]:
            recipes.append(changed(variant=variant, iterations=schedule))
    if controls and base.backbone:
        recipes += [changed(model="linear-probe"), changed(model="attention-pooling", types=first.types)]
    elif controls:
        recipes.append(changed(model="cnn"))
    return {
        configuration_name(getattr(each.options(), "variant", None), each.iterations, each.model): each
        for each in recipes
    }


def runs_of(named: dict[str, Recipe], seeds: int) -> dict[str, Recipe]:
    """By folder name. A whole seed comes first, so that a sweep which is cut short still compares everything."""
    require(seeds >= 1, f"seeds must be at least 1, not {seeds}.")
    folds = range(1, count + 1) if (count := next(iter(named.values())).folds) else [0]
    too_many = f"A sweep holds at most {MOST_RUNS:,} runs. Use fewer --seeds."
    require(seeds * len(folds) * len(named) <= MOST_RUNS, too_many)
    return {
        f"{name}-seed{recipe.seed + offset}{f'-fold{fold}' if fold else ''}": replace(
            recipe, seed=recipe.seed + offset, fold=fold or None
        )
        for offset in range(seeds)
        for fold in folds
        for name, recipe in named.items()
    }
