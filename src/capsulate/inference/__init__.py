"""Using a trained model: its file, prediction, ensembles, metrics and export."""

from capsulate.inference.classifier import Classifier
from capsulate.inference.ensemble import Ensemble
from capsulate.inference.metrics import Evaluation
from capsulate.inference.predictor import Prediction, Predictor
