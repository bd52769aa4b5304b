"""The files of a pretrained backbone, from a folder or the Hugging Face hub: JSON and safetensors, and nothing else."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.validation import require

_SECONDS_TO_ANSWER = 4
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EXAMPLE = "such as facebook/dinov2-small"


def located(name: str) -> str:
    """A folder's absolute path, or else the name as it is."""
    return str(folder.resolve()) if (folder := _folder(name)) else name


def read_json(name: str, file: str) -> dict[str, Any] | None:
    """None if the backbone has no such file."""
    if (path := _fetch(name, file)) is None:
        return None
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise CapsulateError(f"Cannot read {file} of the backbone {name}: {error}.") from error


def download_size(name: str) -> tuple[int, bool]:
    """The bytes of its weights, and whether they are already here."""
    files = {file: _local(name, file) for file in _weight_files(name)}
    sizes = (path.stat().st_size if path else _remote_size(name, file) for file, path in files.items())
    return sum(size or 0 for size in sizes), all(files.values())


def fetch_weights(name: str) -> list[Path]:
    paths = [_fetch(name, file) for file in _weight_files(name)]
    require(
        all(paths),
        f"The backbone {name} has no weights in {_WEIGHTS}. Pickled ones could run code, so they are never read. "
        "Save the model with save_pretrained, which writes safetensors.",
    )
    return [path for path in paths if path]


def read_weights(name: str) -> dict[str, Tensor]:
    try:
        return {key: value for path in fetch_weights(name) for key, value in safetensors.torch.load_file(path).items()}
    except (OSError, safetensors.SafetensorError) as error:
        raise CapsulateError(f"The weights of the backbone {name} are damaged ({error}). Get them again.") from error


def _weight_files(name: str) -> list[str]:
    whole = _local(name, _WEIGHTS) or (not _local(name, _INDEX) and _remote_size(name, _WEIGHTS) is not None)
    shards = None if whole else (read_json(name, _INDEX) or {}).get("weight_map")
    return sorted({Path(str(file)).name for file in shards.values()}) if isinstance(shards, dict) else [_WEIGHTS]


def _folder(name: str) -> Path | None:
    return path if name and (path := Path(name).expanduser()).is_dir() else None


def _local(name: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.utils import validate_repo_id

    if folder := _folder(name):
        return folder / file if (folder / file).is_file() else None
    try:
        validate_repo_id(name)
    except ValueError:
        raise CapsulateError(f"The backbone {name!r} is neither a folder nor a name on the hub, {_EXAMPLE}.") from None
    return Path(cached) if isinstance(cached := try_to_load_from_cache(name, file), str) else None


def _remote_size(name: str, file: str) -> int | None:
    """None if there is no such file. The hub's own download would wait and retry for minutes before it gave up."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    if _folder(name):
        return None
    try:
        return get_hf_file_metadata(hf_hub_url(name, file), timeout=_SECONDS_TO_ANSWER).size or 0
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # of whichever HTTP library the hub's client uses
        raise _unavailable(name, error) from error


def _fetch(name: str, file: str) -> Path | None:
    from huggingface_hub import hf_hub_download

    if (path := _local(name, file)) or _remote_size(name, file) is None:
        return path
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:
        raise _unavailable(name, error) from error


def _unavailable(name: str, error: Exception) -> CapsulateError:
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return CapsulateError(
            f"There is no folder {name}, and the hub has no backbone of that name that you may read. "
            f"Check the spelling of the name, {_EXAMPLE}."
        )
    cause = getattr(error, "strerror", None) or type(error).__name__
    return CapsulateError(
        f"Cannot download the backbone {name} ({cause}). Check the network, or give a folder that holds a copy."
    )
