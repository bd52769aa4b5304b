"""Tensors and a versioned JSON description in one safetensors file. Reading one never runs code."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from capsulate.errors import CapsulateError
from capsulate.files import newer_format, write_atomically

_HEADER_START = 8


def write_tensors(path: Path, kind: str, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    # Copies, since safetensors refuses tied weights. One metadata key, since it would order several at random.
    plain = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    write_atomically(path, safetensors.torch.save(plain, {f"capsulate.{kind}": json.dumps(description)}))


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
            return description, {name: opened.get_tensor(name).clone() for name in opened.keys()}  # noqa: SIM118
    except OSError as error:
        raise CapsulateError(f"Cannot read the {kind} file {path}: {error.strerror or error}.") from error
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise CapsulateError(f"{path} is truncated or damaged ({error}). Copy it again from its source.") from error
