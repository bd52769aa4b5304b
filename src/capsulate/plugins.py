"""Models and rules that other installed packages offer. See docs/extending.md."""

from importlib.metadata import entry_points

from capsulate import console

_tried: set[str] = set()


def load_plugins() -> None:
    """Import each entry point's module once, or call its function. One that fails does not stop the others."""
    for entry in entry_points(group="capsulate.plugins"):
        if entry.value not in _tried:
            _tried.add(entry.value)
            try:
                if callable(target := entry.load()):
                    target()
            except Exception as error:
                console.warn(f"The plugin {entry.name} did not load: {type(error).__name__}: {error}")
