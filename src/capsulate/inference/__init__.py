"""Using a trained model: its file, prediction and ensembles."""

from capsulate.inference.classifier import Classifier
from capsulate.inference.ensemble import Ensemble
from capsulate.inference.predictor import Prediction, Predictor
