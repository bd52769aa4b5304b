"""Export to ONNX: the reference path, in standard operators, checked against the model before it is written."""

import copy
import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from capsulate.data import Preprocessing
from capsulate.files import write_atomically
from capsulate.models import Model
from capsulate.ops import use_backend
from capsulate.validation import require

OPSET = 18
TOLERANCE = 1e-3
_LARGEST_FILE = 2**31  # protobuf's limit


class _Exported(nn.Module):
    def __init__(self, model: Model, temperature: float) -> None:
        super().__init__()
        self.model, self.temperature = copy.deepcopy(model).to("cpu", torch.float32), temperature

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model.logits(images)
        return self.model.scores(logits), (logits / self.temperature).softmax(1)


def export_onnx(
    path: Path, model: Model, classes: tuple[str, ...], preprocessing: Preprocessing, temperature: float
) -> float:
    """Returns the largest difference in any score or probability between the file and the model."""
    require(path.suffix.lower() == ".onnx", f"An export's name ends in .onnx, and {path} does not.")
    require(path.parent.is_dir(), f"There is no folder {path.parent}. Make it, or choose another place.")
    require(
        all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))),
        "Export needs the onnx extra: pip install onnx onnxruntime onnxscript",
    )
    require(4 * model.parameter_count() < _LARGEST_FILE, "One ONNX file holds at most 2 GiB. Train a smaller model.")
    network = _Exported(model, temperature).eval()
    metadata = {
        "classes": classes,
        "preprocessing": preprocessing.to_dict(),
        "preprocessing_steps": preprocessing.steps(),
    }
    content = _convert(network, {key: json.dumps(value) for key, value in metadata.items()})
    difference, rounding = _compare(content, network)
    require(
        difference <= max(TOLERANCE, 10 * rounding),
        f"The exported network differs from the model by {difference:.2g}, so nothing was written. "
        "Upgrade onnxscript and onnxruntime, and try again.",
    )
    write_atomically(path, content)
    return difference


def _convert(network: _Exported, metadata: dict[str, str]) -> bytes:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the optional packages that it lacks
    try:
        with use_backend("reference"), warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                network,
                (torch.zeros(2, *network.model.input_shape),),
                input_names=["images"],
                output_names=["scores", "probabilities"],
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    program.model.metadata_props.update(metadata)
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the user's machine
    content: bytes = program.model_proto.SerializeToString()
    return content


@torch.no_grad()
def _compare(content: bytes, network: _Exported) -> tuple[float, float]:
    """The file's largest difference from the network, and that of float32 from float64, at two batch sizes."""
    import onnxruntime

    runtime = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    channels, *size = network.model.input_shape
    blotches = torch.rand(4, channels, 6, 6, generator=torch.Generator().manual_seed(0))
    images = F.interpolate(blotches, size, mode="bilinear")
    batches = [runtime.run(None, {"images": batch.numpy()}) for batch in images.split([1, 3])]
    exported = torch.cat([torch.stack([torch.from_numpy(output) for output in batch]) for batch in batches], 1)
    expected = torch.stack(network(images))
    exact = torch.stack(network.double()(images.double()))
    return (exported - expected).abs().max().item(), (expected - exact).abs().max().item()
