"""The files of a pretrained backbone, from a folder or the Hugging Face hub: JSON and safetensors, and nothing else."""

import json
import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from capsulate import console
from capsulate.errors import CapsulateError
from capsulate.options.matrix import DEFAULT_BACKBONE
from capsulate.validation import require

# The default stays the same network, whatever its publisher uploads later. Other names mean their branch `main`.
REVISIONS = {DEFAULT_BACKBONE: "ed25f3a31f01632728cabb09d1542f84ab7b0056"}

_CONFIG = "config.json"
_IMAGE_PROCESSOR = "preprocessor_config.json"
_WHOLE_PROCESSOR = "processor_config.json"  # which may hold the image processor's settings, and then wins
_WEIGHTS = ["model.safetensors", "model-*-of-*.safetensors"]  # in one file, or in shards
_SECONDS_BETWEEN_TRIES = 1, 2, 4
_FROM_SCRATCH = "--backbone none trains from scratch, which is far less accurate."


def locate(name: str) -> str:
    """Return a folder's absolute path, or else the name as it is."""
    folder = _own_folder(name)
    return str(folder.resolve()) if folder else name


def without_local_path(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's options with a backbone's folder cut down to its name, for a file that others may get."""
    backbone = str(options.get("backbone"))
    for path in PurePosixPath(backbone), PureWindowsPath(backbone):
        if path.is_absolute():
            is_keyword = path.name.strip().lower() in ("", "auto", "none")
            return {**options, "backbone": f"./{path.name}" if is_keyword else path.name}
    return dict(options)


def read_configuration(name: str) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """Return the settings of the backbone's network, and those of its image processor. What it lacks is None."""
    folder = _own_folder(name) or _configuration_from_the_hub(name)
    return _read_json(name, folder / _CONFIG), _read_processor(name, folder)


def weights_size(name: str) -> tuple[int, bool]:
    """Return the size of its weights in bytes, and whether they are already here."""
    files = _weights_in(_folder_here(name, _WEIGHTS))
    if files or _own_folder(name):
        return sum(file.stat().st_size for file in files), True
    return sum(file.file_size for file in _snapshot(name, _WEIGHTS, dry_run=True)), False


def fetch_weights(name: str) -> list[Path]:
    files = _weights_in(_folder_here(name, _WEIGHTS))
    if not files and not _own_folder(name):
        files = _weights_in(Path(_snapshot(name, _WEIGHTS, shows_progress=sys.stderr.isatty())))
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


def _configuration_from_the_hub(name: str) -> Path:
    """Return the folder in the hub's cache. The network is asked only if that leaves the normalisation in doubt."""
    cached = _folder_here(name, [_CONFIG])
    if cached is None or not (cached / _CONFIG).is_file():
        lacking = ""
    elif _read_processor(name, cached) is None and _may_have_a_processor(name, cached):
        lacking = f" Its cached copy has no {_IMAGE_PROCESSOR}, which says how to normalise its images."
    else:
        return cached
    return Path(_snapshot(name, [_CONFIG, _IMAGE_PROCESSOR, _WHOLE_PROCESSOR], lacking=lacking))


def _may_have_a_processor(name: str, cached: Path) -> bool:
    """Return whether the hub may hold a processor's file that the cache lacks, as far as the cache remembers."""
    from huggingface_hub import errors, get_cached_repo_tree, try_to_load_from_cache

    try:
        published = {file.path for file in get_cached_repo_tree(name, revision=cached.name)}
    except errors.CachedRepoTreeNotFoundError:
        # A download of single files keeps no listing, but notes each file that the hub did not have.
        return try_to_load_from_cache(name, _IMAGE_PROCESSOR, revision=cached.name) is None
    return any(file in published and not (cached / file).is_file() for file in (_IMAGE_PROCESSOR, _WHOLE_PROCESSOR))


def _read_processor(name: str, folder: Path) -> dict[str, Any] | None:
    whole = _read_json(name, folder / _WHOLE_PROCESSOR) or {}
    nested = whole.get("image_processor")
    return nested if isinstance(nested, dict) else _read_json(name, folder / _IMAGE_PROCESSOR)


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
    folder = _own_folder(name)
    if folder:
        return folder
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=_revision(name), allow_patterns=patterns, local_files_only=True))
    except errors.HFValidationError:
        raise CapsulateError(
            f"The backbone {name!r} is neither a folder nor a name on the hub, such as {DEFAULT_BACKBONE}."
        ) from None
    except errors.LocalEntryNotFoundError:
        return None


def _revision(name: str) -> str | None:
    return REVISIONS.get(name.lower())  # The hub ignores the case of a name.


def _snapshot(
    name: str, patterns: list[str], *, dry_run: bool = False, shows_progress: bool = False, lacking: str = ""
) -> Any:
    """Return what `snapshot_download` does. A failure that may pass is tried again, and any other gets one message.

    `lacking` is a sentence for that message, on why the cache would not do.
    """
    from huggingface_hub import constants, model_info, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    pauses = list(_SECONDS_BETWEEN_TRIES)
    while True:
        try:
            # The download itself would wait without end for a hub that never answers.
            model_info(name, revision=_revision(name), timeout=constants.HF_HUB_ETAG_TIMEOUT)
            with nullcontext() if shows_progress else disable_progress_bars():
                return snapshot_download(name, revision=_revision(name), allow_patterns=patterns, dry_run=dry_run)
        except Exception as error:  # of whichever HTTP library the client uses
            cause = _unwrapped(error)
            if not pauses or not _may_pass(cause):
                raise CapsulateError(_failure_message(name, cause, lacking)) from error
            console.notify(f"Asking the hub for {name} again ({_in_words(cause)}).")
            time.sleep(pauses.pop(0))


def _unwrapped(error: BaseException) -> BaseException:
    """Return the failure behind the client's complaint that a file is not in the cache."""
    from huggingface_hub import errors

    while isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    return error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _is_of_the_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno is not None and not isinstance(error, ConnectionError)


def _may_pass(error: BaseException) -> bool:
    from huggingface_hub import errors

    status = _status(error)
    if status is not None:
        return status in (408, 429) or status >= 500
    return not isinstance(error, errors.OfflineModeIsEnabled) and not _is_of_the_disk(error)


def _in_words(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if _status(error):
        return f"the hub answered {_status(error)}"
    if "Timeout" in type(error).__name__:
        return f"no answer in time; HF_HUB_ETAG_TIMEOUT is {constants.HF_HUB_ETAG_TIMEOUT} seconds"
    return getattr(error, "strerror", None) or type(error).__name__


def _failure_message(name: str, error: BaseException, lacking: str) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"The backbone {name} is gated. Accept its terms at {constants.ENDPOINT}/{name}, "
            f"and log in with `hf auth login`. {_FROM_SCRATCH}"
        )
    if _status(error) in (401, 404) and _revision(name) is None and not lacking:
        return (
            f"There is no folder {name}, and the hub has no backbone of that name that you may read. "
            f"Check the spelling of the name, such as {DEFAULT_BACKBONE}. A private one needs `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        remedy = "Unset that"
    elif _is_of_the_disk(error):
        remedy = f"Make room in {constants.HF_HUB_CACHE}, name another folder in HF_HOME"
    elif _status(error) in (401, 403):
        remedy = "Check your token with `hf auth whoami`, and whether your proxy allows this model"
    else:
        remedy = "Check the network"
    return (
        f"Cannot download the backbone {name} ({_in_words(error)}).{lacking} "
        f"{remedy}, or give a folder that holds a copy. {_FROM_SCRATCH}"
    )
