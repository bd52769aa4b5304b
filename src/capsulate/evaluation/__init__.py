"""How good a model's predictions are: metrics with intervals, comparisons, and the tables and plots of a paper."""

from capsulate.evaluation.comparison import Comparison
from capsulate.evaluation.predictions import Predictions
from capsulate.evaluation.result import Evaluation
