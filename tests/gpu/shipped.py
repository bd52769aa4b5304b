"""The routed layers of the shipped models, at their recipes' batch sizes."""

from routing_cases import DynamicCase, EMCase

from capsulate.ops import Window

EM_LAYERS = {
    "fashion-mnist first": EMCase(128, 12, 12, 8, 16, Window(3, 2)),
    "fashion-mnist second": EMCase(128, 5, 5, 16, 16, Window(3, 1)),
    "fashion-mnist classes": EMCase(128, 3, 3, 16, 10, Window()),
    "belgium-ts first": EMCase(16, 20, 20, 8, 16, Window(3, 2)),
    "belgium-ts second": EMCase(16, 9, 9, 16, 16, Window(3, 1)),
    "belgium-ts classes": EMCase(16, 7, 7, 16, 62, Window()),
    "yale-b classes": EMCase(32, 7, 7, 16, 38, Window()),
    "default first": EMCase(64, 7, 7, 8, 16, Window(3, 2)),
    "default second": EMCase(64, 3, 3, 16, 16, Window(1, 1)),
}
DYNAMIC_LAYERS = {
    "capsnet mnist": DynamicCase(100, 1152, 10, 16),
    "capsnet cifar-10": DynamicCase(64, 1024, 11, 16),
    "residual-capsnet mnist": DynamicCase(100, 3200, 10, 16),
    "residual-capsnet cifar-10": DynamicCase(64, 4608, 10, 16),
    "dcnet++ second head": DynamicCase(100, 192, 10, 12),
    "dcnet++ third head": DynamicCase(100, 12, 10, 10),
}
