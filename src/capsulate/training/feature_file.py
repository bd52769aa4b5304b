"""A frozen trunk's features on disk, so that each image passes through it once."""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from capsulate.errors import CapsulateError

FEATURES_FOLDER = "features"
_DIGEST = "V32"


def discard_features(folder: Path) -> None:
    """Delete those of a run or a sweep. Those that `CAPSULATE_FEATURES` keeps are elsewhere."""
    shutil.rmtree(folder / FEATURES_FOLDER, ignore_errors=True)


class FeatureFile:
    """Records of features and their image's digest. It only grows, so a kill loses at most a batch."""

    def __init__(self, folder: Path, key: str, shape: tuple[int, ...], dtype: DTypeLike = "<f2") -> None:
        kept = os.environ.get("CAPSULATE_FEATURES")
        self.path = (Path(kept).expanduser() if kept else folder / FEATURES_FOLDER) / f"{key}.features"
        self.record = np.dtype([("features", dtype, shape), ("digest", _DIGEST)])
        self.records = np.empty(0, self.record)
        self.row_by_digest: dict[bytes, int] = {}

    def rows(self, batches: Iterable[Tensor], encode: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the row of each image's features, once the new ones are encoded. Batches are [N, C, H, W]."""
        rows: list[int] = []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock")), self.path.open("ab") as file:
                size = self.path.stat().st_size
                if torn := size % self.record.itemsize:
                    file.truncate(size - torn)
                count = self._read_new_records()
                for batch in batches:
                    digests = [hashlib.sha256(image.data).digest() for image in batch.contiguous().numpy()]
                    new = {digest: place for place, digest in enumerate(digests) if digest not in self.row_by_digest}
                    if new:
                        file.write(self._records(encode(batch[list(new.values())]), list(new)).data)
                        self.row_by_digest |= zip(new, range(count, count + len(new)), strict=True)
                        count += len(new)
                    rows += [self.row_by_digest[digest] for digest in digests]
                file.flush()
                self._read_new_records()
        except OSError as error:
            raise CapsulateError(
                f"Cannot keep the trunk's features in {self.path.parent}: {error.strerror}. They take "
                f"{self.record.itemsize / 1e3:.0f} kB an image. Make room, or name a folder in CAPSULATE_FEATURES."
            ) from error
        return torch.tensor(rows, dtype=torch.int64)

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Return float32 [N, *shape]."""
        return torch.from_numpy(self.records["features"][rows.cpu().numpy()]).float()

    def _records(self, features: Tensor, digests: list[bytes]) -> NDArray[np.void]:
        records = np.empty(len(digests), self.record)
        limit = float(np.finfo(self.record["features"].base).max)
        records["features"] = features.float().clamp(-limit, limit).cpu()
        records["digest"] = digests
        return records

    def _read_new_records(self) -> int:
        known = len(self.records)
        if self.path.stat().st_size:
            self.records = np.memmap(self.path, self.record, "r")
        digests = self.records["digest"][known:].tolist()
        self.row_by_digest |= zip(digests, range(known, len(self.records)), strict=True)
        return len(self.records)
