"""How a pretrained backbone wants its pixels, as measured on the image processor that `transformers` has for it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from capsulate.errors import CapsulateError

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_IMAGENET_IN_GREY = {"image_mean": 0.449, "image_std": 0.226}
_PLAIN_PROCESSOR = "ViTImageProcessorPil"  # which only rescales and normalises
_USUAL_SIDE = 224
# Capsulate shapes the images itself, so a processor is asked only what it does to their values.
_SHAPING = "do_resize", "do_center_crop", "do_pad", "do_thumbnail", "do_align_long_axis", "do_convert_rgb"
_DIGITS = 6  # A processor computes in float32, so further digits are noise.


def input_rules(name: str, network: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return each channel's `mean` and `spread` for pixels in [0, 1], whether their order is `bgr`, and the `side`.

    Args:
        name: The backbone's name, for a message.
        network: The configuration of its network.
        settings: Those of its image processor, which may come from a stranger's file. They are empty if it has none.
    """
    settings = {key: value for key, value in settings.items() if value is not None}
    channels = getattr(network, "num_channels", 3)
    try:
        processor = _processor(network.model_type, channels, settings)
        return _normalisation(processor, channels) | {"side": _side(network, settings)}
    except Exception as error:  # Each processor's checks raise errors of their own.
        raise CapsulateError(
            f"The image processor of the backbone {name} is damaged or unfit: {' '.join(str(error).split()):.200}. "
            "Correct its preprocessor_config.json, or choose another backbone."
        ) from error


def _processor(model_type: str, channels: int, settings: dict[str, Any]) -> Any:
    """Return the processor that the settings name, or else the architecture's, in its version without torchvision."""
    import transformers
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    by_architecture = {kind: names.get("pil") for kind, names in IMAGE_PROCESSOR_MAPPING_NAMES.items()}
    named = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    if named:
        stem = named.replace("FeatureExtractor", "ImageProcessor").removesuffix("Fast").removesuffix("Pil")
        class_name = f"{stem}Pil"
    else:
        class_name = by_architecture.get(model_type) or _PLAIN_PROCESSOR
    if not settings or class_name not in by_architecture.values():
        class_name = _PLAIN_PROCESSOR
        settings = {**(_IMAGENET if channels == 3 else _IMAGENET_IN_GREY), **settings}
    return getattr(transformers, class_name).from_dict(settings | dict.fromkeys(_SHAPING, False))


def _normalisation(processor: Any, channels: int) -> dict[str, Any]:
    """Pass three flat images through the processor: a black one, a white one, and one with only its first channel."""
    images = np.zeros((3, 8, 8, channels), np.uint8)
    images[1] = 255
    images[2, ..., 0] = 255
    with np.errstate(all="ignore"):
        pixels = processor(list(images), input_data_format="channels_last")["pixel_values"]
        black, white, first = np.asarray(pixels, np.float64)[:, :, 0, 0]
        spread = 1 / (white - black)
        mean = -black * spread
    if not np.isfinite([mean, spread]).all() or not spread.all():
        raise ValueError("it does not tell black from white")
    return {
        "mean": [float(f"{value:.{_DIGITS}g}") for value in mean],
        "spread": [float(f"{value:.{_DIGITS}g}") for value in spread],
        "bgr": bool(first[0] == black[0]),
    }


def _side(network: Any, settings: Mapping[str, Any]) -> int:
    if settings.get("do_center_crop", True) and "crop_size" in settings:
        size = settings["crop_size"]
    else:
        size = settings.get("size", getattr(network, "image_size", _USUAL_SIDE))
    sides = list(size.values()) if isinstance(size, dict) else np.atleast_1d(size).tolist()
    return int(min(side for side in sides if side))
