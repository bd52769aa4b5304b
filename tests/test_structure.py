"""How the package is put together."""

import ast
import re

import networkx
from toys import ROOT, python

SOURCE = ROOT / "src"
FILES = {
    ".".join(file.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in SOURCE.rglob("*.py")
}


def imports_of(file):
    """Every module of the package that the file names, also inside a function or for type checking alone."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module in FILES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


def test_only_the_export_method_imports_in_a_circle():
    graph = networkx.DiGraph((name, other) for name, file in FILES.items() for other in imports_of(file))
    graph.remove_edge("capsulate.inference.classifier", "capsulate.export")
    assert next(networkx.simple_cycles(graph), None) is None


def test_the_options_need_no_torch():
    check = "import sys, capsulate.options.parsing, capsulate.cli; print('torch' in sys.modules)"
    assert python("-c", check) == "False\n"


def test_the_trainer_the_predictor_and_the_exporters_ask_the_model_and_the_task():
    names = "training.trainer", "training.loop", "training.loaders", "training.scoring", "export", "inference.predictor"
    names += "inference.classifier", "inference.ensemble", "inference.scoring", "lowered.c_source"
    files = [file for name, file in FILES.items() if name.removeprefix("capsulate.").startswith(names)]
    assert len(files) > len(names)
    for file in files:
        nodes = ast.walk(ast.parse(file.read_bytes()))
        words = {getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes}
        assert [word for word in words if re.search("backbone|multi_?label|probe", word, re.IGNORECASE)] == [], file
