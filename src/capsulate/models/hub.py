"""The files of a pretrained backbone, from a folder or the Hugging Face hub: JSON and safetensors, and nothing else."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.options.matrix import DEFAULT_BACKBONE
from capsulate.validation import require

CONFIG, PROCESSOR = "config.json", "preprocessor_config.json"
_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors"]  # in one file, or in shards


def locate(name: str) -> str:
    """Return a folder's absolute path, or else the name as it is."""
    folder = _own_folder(name)
    return str(folder.resolve()) if folder else name


def read_configuration(name: str) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """Return the backbone's two JSON files, that of the network and that of its processor. One it lacks is None."""
    files = [CONFIG, PROCESSOR]
    folder = _folder_here(name, files)
    if folder is None or not (_own_folder(name) or all((folder / file).is_file() for file in files)):
        folder = _download(name, files)
    return _read_json(name, folder / CONFIG), _read_json(name, folder / PROCESSOR)


def weights_size(name: str) -> tuple[int, bool]:
    """Return the size of its weights in bytes, and whether they are already here."""
    files = _weights_in(_folder_here(name, _WEIGHTS))
    if files or _own_folder(name):
        return sum(file.stat().st_size for file in files), True
    with _asking_the_hub(name, shows_progress=False) as hub:
        return sum(file.file_size for file in hub.snapshot_download(name, allow_patterns=_WEIGHTS, dry_run=True)), False


def fetch_weights(name: str) -> list[Path]:
    files = _weights_in(_folder_here(name, _WEIGHTS))
    if not files and not _own_folder(name):
        files = _weights_in(_download(name, _WEIGHTS, shows_progress=sys.stderr.isatty()))
    require(
        files,
        f"The backbone {name} has no weights in {_WEIGHTS[0]}. Pickled ones could run code, so they are never read. "
        "Save the model with save_pretrained, which writes safetensors.",
    )
    return files


def read_weights(name: str) -> dict[str, Tensor]:
    try:
        return {key: value for file in fetch_weights(name) for key, value in safetensors.torch.load_file(file).items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise CapsulateError(f"The weights of the backbone {name} are damaged ({error}). Get them again.") from error


def _read_json(name: str, file: Path) -> dict[str, Any] | None:
    if not file.is_file():
        return None
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CapsulateError(f"Cannot read {file.name} of the backbone {name}: {error}.") from error


def _weights_in(folder: Path | None) -> list[Path]:
    if folder is None:
        return []
    whole, shards = (sorted(folder.glob(pattern)) for pattern in _WEIGHTS)
    return whole or shards


def _own_folder(name: str) -> Path | None:
    folder = Path(name).expanduser()
    return folder if name and folder.is_dir() else None


def _folder_here(name: str, patterns: list[str]) -> Path | None:
    """Return the user's folder, or that in the hub's cache, without using the network."""
    if folder := _own_folder(name):
        return folder
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    except errors.HFValidationError:
        raise CapsulateError(
            f"The backbone {name!r} is neither a folder nor a name on the hub, such as {DEFAULT_BACKBONE}."
        ) from None
    except errors.LocalEntryNotFoundError:
        return None


def _download(name: str, patterns: list[str], shows_progress: bool = False) -> Path:
    with _asking_the_hub(name, shows_progress) as hub:
        # The download itself would wait without end for a hub that never answers.
        with suppress(hub.errors.OfflineModeIsEnabled):
            hub.model_info(name, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        return Path(hub.snapshot_download(name, allow_patterns=patterns))


@contextmanager
def _asking_the_hub(name: str, shows_progress: bool) -> Iterator[Any]:
    """Yield the hub's client, and turn its failures into one message."""
    import huggingface_hub
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if shows_progress else disable_progress_bars():
            yield huggingface_hub
    except Exception as error:  # of whichever HTTP library the client uses
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise CapsulateError(
                f"There is no folder {name}, and the hub has no backbone of that name that you may read. "
                f"Check the spelling of the name, such as {DEFAULT_BACKBONE}."
            ) from error
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise CapsulateError(
            f"Cannot download the backbone {name} ({cause}). Check the network, or give a folder that holds a copy. "
            "--backbone none trains from scratch, which is far less accurate."
        ) from error
