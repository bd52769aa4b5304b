"""Tensors and a versioned JSON description in one safetensors file. Reading one never runs code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.files import newer_format, write_atomically

_HEADER_START = 8


def checksum(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_tensors(path: Path, kind: str, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    # Copies, since safetensors refuses tied weights. One metadata key, since it would order several at random.
    plain = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    text = json.dumps({**description, "checksum": checksum(description, plain)})
    write_atomically(path, safetensors.torch.save(plain, {f"capsulate.{kind}": text}))


def read_tensors(path: Path, kind: str, newest: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and tensors of a file of this `kind`, whose format is at most `newest`."""
    foreign = CapsulateError(f"{path} is not a Capsulate {kind} file. Give one that `capsulate train` wrote.")
    try:
        with path.open("rb") as file:
            brace = file.read(_HEADER_START + 2)[_HEADER_START:]
        if not b'{"'.startswith(brace):
            raise foreign
        with safetensors.safe_open(path, "pt") as opened:
            if (text := (opened.metadata() or {}).get(f"capsulate.{kind}")) is None:
                raise foreign
            description = json.loads(text)
            if description["format"] > newest:
                raise newer_format(path, description["format"], newest)
            # Copies again: the file is mapped, and may be replaced while they are in use.
            tensors = {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
        stated = description.pop("checksum", None)
        if (stated or description["format"] > 1) and stated != checksum(description, tensors):  # format 1 has none
            raise CapsulateError(f"{path} is damaged: its checksum does not match. Copy it again from its source.")
        return description, tensors
    except OSError as error:
        raise CapsulateError(f"Cannot read the {kind} file {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise CapsulateError(f"{path} is truncated or damaged ({error}). Copy it again from its source.") from error
