"""smallNORB (LeCun, Huang and Bottou 2004), whole or split by viewpoint. Its stereo pairs are two channels."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capsulate.data.manifest import SplitName
from capsulate.data.preprocessing import Preprocessing
from capsulate.data.readers.catalog import Catalog, Part
from capsulate.data.readers.download import Download
from capsulate.data.readers.published import content_of, damaged, find_file

_CLASSES = "animal", "human", "airplane", "truck", "car"
_STEMS: dict[SplitName, str] = {
    "train": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "test": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
_CHECKSUMS = {
    ("train", "dat"): "5ffd6272a07d32695ee1082a26a41a93a37aab8c28da047f8c34ed348d214873",
    ("train", "cat"): "2784e542c1922060691090952b6cd6278879a216c90f81476f0f00256d42cdaa",
    ("train", "info"): "de7eb932ebe7a4ee16217fead60660d0eb3d23632c2f4d1c51f88c501c17bf32",
    ("test", "dat"): "cf7104eed3e51174d2f65b66d1e5878b9da233b886f161b0d88f4510ba2c7474",
    ("test", "cat"): "ecaf6d5bb8c3bc5eab9cf0258f6d2198dd474e016e374836fc097f2e5ff509ff",
    ("test", "info"): "16adf314226327ee006d1a44db8cfef52773c06c829951d5653a9f6f310248a2",
}
_TYPES: dict[int, np.dtype[Any]] = {0x1E3D4C55: np.dtype("u1"), 0x1E3D4C54: np.dtype("<i4")}
_FAMILIAR = {"azimuth": (300, 320, 340, 0, 20, 40), "elevation": (30, 35, 40)}

DOWNLOADS = tuple(
    Download(f"https://cs.nyu.edu/~yann/data/norb-v1.0-small/{stem}-{kind}.mat.gz", _CHECKSUMS[split, kind])
    for split, stem in _STEMS.items()
    for kind in ("dat", "cat", "info")
)


def read_smallnorb(folder: Path, novel: str | None = None) -> Catalog:
    """With a `novel` azimuth or elevation, the familiar views train, and the test split has a column `view`."""
    parts = {}
    for split, stem in _STEMS.items():
        images, labels, facts = (_array(folder, f"{stem}-{kind}.mat.gz") for kind in ("dat", "cat", "info"))
        is_whole = images.shape[1:2] == (2,) and images.ndim == 4 and facts.shape == (len(images), 4)
        if not (is_whole and labels.shape == (len(images),) and np.isin(labels, range(len(_CLASSES))).all()):
            raise damaged(folder / f"{stem}-*", "the three files do not describe the same pairs")
        columns = {
            "instance": facts[:, 0],
            "elevation": 30 + 5 * facts[:, 1],
            "azimuth": 10 * facts[:, 2],
            "lighting": facts[:, 3],
        }
        if novel:
            columns["view"] = np.where(np.isin(columns[novel], _FAMILIAR[novel]), "familiar", "novel")
        names = [_CLASSES[label] for label in labels.tolist()]
        part = Part.from_array(
            split,
            images.transpose(0, 2, 3, 1),
            names,
            groups=[f"{name} {instance}" for name, instance in zip(names, facts[:, 0].tolist(), strict=True)],
            columns={key: list(map(str, values.tolist())) for key, values in columns.items()},
        )
        parts[split] = part.take(columns["view"] == "familiar") if novel and split == "train" else part
    return Catalog(parts, list(_CLASSES), usual=Preprocessing(48, 48, 2), grouped_by="the toy")


def _array(folder: Path, name: str) -> NDArray[Any]:
    """The header is a type, a rank, and at least three sizes, of which the spare ones mean nothing."""
    file = find_file(folder, name) or folder / name
    content = content_of(file)
    magic, rank, *sizes = np.frombuffer(content[:24].ljust(24, b"\0"), "<i4").tolist()
    start, shape = 8 + 4 * max(rank, 3), sizes[: max(rank, 0)]
    if (
        magic not in _TYPES
        or min(shape, default=0) < 1
        or len(content) != start + _TYPES[magic].itemsize * math.prod(shape)
    ):
        raise damaged(file, "it is not a complete file of smallNORB")
    return np.frombuffer(content, _TYPES[magic], offset=start).reshape(shape)
