"""A trained model as a short list of operations: to predict quickly, to quantise, and to write as C."""

from capsulate.lowered.lowering import lower, why_not_lowered
from capsulate.lowered.operations import Program
