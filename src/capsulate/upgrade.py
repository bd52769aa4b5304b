"""Bringing what earlier formats stored to the present one. Each kind of file has one function, and all are here.

A function takes what a file holds, and returns what the present format would hold. docs/formats.md lists the formats.
"""

from typing import Any

from capsulate.options.rules import PRESENT_FORMAT

Stored = dict[str, Any]


def upgrade_recipe(settings: Stored, stored_format: int) -> Stored:
    """Upgrade the settings of a run. They are complete, so no preset lies under them."""
    if stored_format < 3:
        # Format 1 has no `as_is`, and read its data as format 2 does with that option on.
        settings = {"as_is": True, "read_as_format": 2, "priors": "data", "cross_fit": 0} | settings
    return {"preset": "none"} | settings


def upgrade_model(description: Stored) -> Stored:
    """Upgrade the JSON description of a model file. Its tensors need no change."""
    if description["format"] < 3:
        description = {"reading": {}} | description | {"task": _named_task(description.get("task"))}
        as_trained = {"reader": "pillow", "range": "bytes", "byte_range": None, "pages": "auto"}
        description["preprocessing"] = description["preprocessing"] | as_trained
    return description | {"format": PRESENT_FORMAT}


def upgrade_state(description: Stored) -> Stored:
    """Upgrade the JSON description of a stopped run's state. Format 1 lacks some keys, whose defaults suit it."""
    progress = dict(description["progress"])
    if description["format"] < 3:
        task = _named_task(progress.pop("task", None))
        progress["calibration"] = {"temperature": progress.pop("temperature"), "task": task}
        if progress.get("recipe"):
            progress["recipe"] = upgrade_recipe(progress["recipe"], description["format"])
    return {"format": PRESENT_FORMAT, "progress": progress}


def upgrade_sweep(description: Stored) -> Stored:
    """Upgrade sweep.json. An earlier sweep took defaults that the same command no longer gives, so it keeps them."""
    if description["format"] < 3:
        settings = upgrade_recipe(description["settings"], description["format"])
        description = description | {"settings": settings, "keeps_its_defaults": True}
    return description | {"format": PRESENT_FORMAT}


def _named_task(task: Stored | None) -> Stored:
    """Before format 3 a task had no name, and only that of several labels had any values."""
    if task:
        return {"name": "multilabel", "log_priors": []} | task
    return {"name": "multiclass", "offset": 0.0, "thresholds": [], "log_priors": []}
