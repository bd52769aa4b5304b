"""The command that scores a model: evaluate."""

from pathlib import Path
from typing import Literal

import capsulate
from capsulate import console
from capsulate.cli.flags import ReadingFlags, typed
from capsulate.cli.inference import Others
from capsulate.cli.output import say_json
from capsulate.validation import require


def evaluate(
    model: Path,
    data: str,
    /,
    *,
    others: Others = None,
    combine: Literal["probabilities", "scores"] = "probabilities",
    split: Literal["train", "val", "test"] | None = None,
    by: str | None = None,
    against: Path | None = None,
    out: Path | None = None,
    robustness: bool = False,
    json: bool = False,
    flags: ReadingFlags = None,
) -> None:
    """Score a model on labelled images.

    Args:
        model: A run folder or a model file
        data: A dataset's name, a folder, a CSV file or an .npz file
        others: Another model for an ensemble. May be repeated
        combine: Whether an ensemble averages probabilities, the default, or sums scores
        split: One of the data's own. Default: test, else val, else all images
        by: A column of the table, by whose values to split the results
        against: Another model, to test whether the two differ
        out: A folder for every prediction, the tables and the plots
        robustness: Also score the images after rotations, shifts and scalings
        json: Print one JSON object, with every figure
    """
    from capsulate.cli.evaluation_output import Findings

    require(not (robustness and others), "--robustness looks at one model. Leave out --with.")
    require(not (out and out.is_file()), f"{out} is a file. Give a folder as --out.")
    predictor, rival = capsulate.load(model, *others or (), combine=combine), against and capsulate.load(against)
    evaluation, comparison, changes = predictor.evaluate(data, split, **typed(flags)), None, None
    parts = evaluation.by(by) if by else {}
    with console.silenced():  # the same warnings again
        if rival:
            rival._remembered = predictor._remembered  # so that both read the same images
            theirs = rival.evaluate(data, split, **typed(flags))
            comparison = evaluation.against(theirs, (str(model), str(against)))
        images = predictor._load(data, predictor._preprocessings[0], split, typed(flags)) if robustness else None
    if images:
        changes = capsulate.robustness(capsulate.load(model), images)
    findings = Findings(evaluation, by, parts, comparison, changes)
    if out:
        findings.save(out)
    if json:
        say_json(findings.to_dict())
    else:
        findings.say()
