"""How far a model's answers move when its backbone computes in float32, as in an export or on another processor.

python benchmarks/precision.py RUN DATA
"""

import sys

import numpy as np

import capsulate

run, data = sys.argv[1:]
classifier = capsulate.load(run)
precision, own = classifier.model.trunk_precision, classifier.evaluate(data)
classifier.model.set_trunk_precision("float32")
exact = classifier.evaluate(data)

differences = np.abs(own.predictions.probabilities - exact.predictions.probabilities).max(1)
changed = (own.predictions.y_pred != exact.predictions.y_pred).any(1).sum()
print(f"Accuracy: {own.accuracy:.2%} in {precision}, {exact.accuracy:.2%} in float32.")
print(f"{changed} of {own.images:,} answers change.")
print(f"An image's probabilities move by {differences.mean():.4f} on average, and by at most {differences.max():.3f}.")
