"""What is asked of each image, one label or several, and how logits become the answer."""

from capsulate.tasks.base import Curve, Task
from capsulate.tasks.calibration import MULTICLASS, MULTILABEL, Calibration, Decisions, is_correct, task_of
