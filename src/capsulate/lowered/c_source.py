"""A program as one C file and its header."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from torch import Tensor

from capsulate.lowered.c_calls import Call, Calls
from capsulate.lowered.operations import Buffer, Program
from capsulate.lowered.quantizing import PIXELS, Levels
from capsulate.lowered.workspace import Need, plan_workspace
from capsulate.tasks import Calibration
from capsulate.validation import require

BANNER = "/* An image classifier, exported by Capsulate."
C_FILES = Path(__file__).with_name("c")

_TYPES = {torch.float32: ("float", "{:.8e}f", 7), torch.int32: ("int32_t", "{}", 8), torch.int8: ("int8_t", "{}", 20)}
_LARGEST_INDEX = 2**31


@dataclass(frozen=True)
class CSource:
    prefix: str
    source: str
    header: str
    sizes: dict[str, int]  # the header's macros, without their prefix
    constant_bytes: int
    multiply_adds: int


def prefix_for(stem: str) -> str:
    """An identifier that neither C nor C++ reserves."""
    prefix = "_".join(re.findall("[A-Za-z0-9]+", stem))
    return prefix if prefix[:1].isalpha() else f"model_{prefix}".rstrip("_")


def write_c(
    program: Program,
    prefix: str,
    classes: Sequence[str],
    calibration: Calibration,
    steps: Sequence[str],
    levels: Mapping[Buffer, Levels],
) -> CSource:
    """Every name that it shows to a linker begins with `prefix`.

    Args:
        calibration: How logits become the answer. If it has a familiarity, the C rejects unfamiliar images.
        steps: How to prepare an image, for the header.
        levels: Of the buffers that hold bytes. With any, the weights are int8.
    """
    writer = Calls(levels and {**levels, program.image: PIXELS})
    calls = [writer.of(operation) for operation in program.operations]
    offsets, workspace = plan_workspace(_needs(program, calls, levels))
    largest = max(workspace, *map(len, writer.constants.values()))
    require(largest < _LARGEST_INDEX, "This model is too large for C's 32-bit indices. Train a smaller one.")

    def declared(name: str, buffer: Buffer) -> str:
        place = "(void *)pixels" if buffer is program.image else f"memory + {offsets[buffer]}"
        scale, zero = PIXELS if buffer is program.image else levels.get(buffer, Levels())
        shape = f"{buffer.rows}, {buffer.columns}, {buffer.channels}"
        return f"const tensor {name} = {{{place}, {shape}, {f'{scale:.8e}f' if scale else 0}, {zero}}};"

    body = []
    for step, (operation, call) in enumerate(zip(program.operations, calls, strict=True)):
        lines = [declared(f"in{index}", buffer) for index, buffer in enumerate(operation.inputs)]
        lines += [declared(f"out{index}", buffer) for index, buffer in enumerate(operation.outputs)]
        lines += [f"void *const scratch = memory + {offsets[step]};"] if call.scratch else []
        body += ["{", *(f"    {line}" for line in lines + call.lines), "}"]
    ending, rejects = writer.answer(calibration), calibration.familiarity is not None
    body.append(declared("logits", program.logits))
    if rejects:
        body.append(declared("features", program.features))
    body += ending.lines
    files = ["tensor.c", *(file for call in (*calls, ending) for file in call.files)]

    image = program.image
    sizes = {"HEIGHT": image.rows, "WIDTH": image.columns, "CHANNELS": image.channels}
    sizes |= {"CLASSES": len(classes), "WORKSPACE_BYTES": workspace}
    values = {
        "banner": BANNER,
        "prefix": prefix,
        "sizes": sizes,
        "steps": steps,
        "rejects": rejects,
        "thresholds": [f"{threshold:.8e}f" for threshold in calibration.curve.thresholds],
        "definitions": list(dict.fromkeys(writer.definitions)),
        "sources": [(C_FILES / name).read_text(encoding="utf-8") for name in dict.fromkeys(files)],
        "arrays": ["\n".join(_array(*constant)) for constant in writer.constants.items()],
        "names": list(map(_string, classes)),
        "body": body,
    }
    templates = Environment(
        loader=FileSystemLoader(C_FILES), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    source, header = (templates.get_template(f"model.{kind}.jinja").render(values) for kind in "ch")
    constant_bytes = sum(each.nbytes for each in writer.constants.values())
    return CSource(prefix, source, header, sizes, constant_bytes, program.multiply_adds())


def _needs(program: Program, calls: list[Call], levels: Mapping[Buffer, Levels]) -> dict[Buffer | int, Need]:
    """Of each buffer, and of each step's scratch."""
    needs: dict[Buffer | int, Need] = {step: Need(call.scratch, step, step) for step, call in enumerate(calls)}
    for step, operation in enumerate(program.operations):
        needs |= {each: needs[each]._replace(last=step) for each in operation.inputs if each is not program.image}
        needs |= {each: Need(each.size * (1 if each in levels else 4), step, step) for each in operation.outputs}
    return needs


def _array(name: str, values: Tensor) -> Iterator[str]:
    kind, form, per_line = _TYPES[values.dtype]
    yield f"static const {kind} {name}[{len(values)}] = {{"
    numbers = values.tolist()
    for start in range(0, len(numbers), per_line):
        yield f"    {', '.join(map(form.format, numbers[start : start + per_line]))},"
    yield "};"


def _string(text: str) -> str:
    """Whatever could end it, or begin an escape, a trigraph or a comment, is spelt in octal."""
    spelt = re.sub(rb"[^\w ,.:;()+-]", lambda byte: b"\\%03o" % byte[0][0], text.encode(errors="replace"))
    return f'"{spelt.decode()}"'
