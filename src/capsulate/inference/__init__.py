"""Using a trained model: its file, prediction, ensembles, explanations and export."""

from capsulate.evaluation import Evaluation
from capsulate.inference.classifier import Classifier
from capsulate.inference.ensemble import Ensemble
from capsulate.inference.predictor import Prediction, Predictor
