"""Who takes part, and the settings among which validation chooses for each."""

from tasks import NewViews, Task, Unfamiliar, data_of

from capsulate.options.parsing import Settings

DEFAULT, NO_ROUTING, REDESIGNED = "normalized", "normalized, no routing", "normalized, redesigned"

_RULES = "hasani", "hinton", "variational", "self-routing", "inverted-attention"
_AS_THE_OTHERS = {"routing": {"batch_norm": "affine", "loss": "cross-entropy"}, "label_smoothing": 0.1}


def contenders(task: Task) -> dict[str, list[Settings]]:
    """Everyone tries two learning rates. The further tries all go to routing, so that a "no" does not rest on them."""
    is_head = task.settings.get("model") == "capsule-head"
    defaults = {DEFAULT: {}, NO_ROUTING: {"iterations": (1,) if is_head else (1, 1, 1)}}
    defaults |= {name: {"model": name} for name in (["attention-pooling", "linear-probe"] if is_head else ["cnn"])}
    defaults |= {name: {"variant": name} for name in _RULES}
    if isinstance(task, Unfamiliar):  # Here hasani was ahead, which may be owed to its layers and not to its routing.
        defaults["hasani, no routing"] = defaults["hasani"] | defaults[NO_ROUTING]
    rates = 0.01, 0.003 if is_head else 0.025
    tries = {name: [settings | {"learning_rate": rate} for rate in rates] for name, settings in defaults.items()}
    for name in "hasani", "hinton":
        tries[name].append(defaults[name] | _AS_THE_OTHERS)
    tries[REDESIGNED] = [{"routing": {"likelihood_weight": 0.25}}, {"variant": "learned-sharpness"}]
    if not is_head:
        images = task.settings["epochs"] * len(data_of(task).train)
        tries[REDESIGNED] += [{"model": "rising", "rise": images * 3 // 4}, {"model": "shared"}]
    if isinstance(task, NewViews):  # Elsewhere its distorted images would break the protocol.
        tries[REDESIGNED].append({"model": "following", "following": 0.1})
    return tries
