"""Fetching and unpacking the files of a named dataset, so that a failure leaves nothing half done."""

import logging
import shutil
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from capsulate import console
from capsulate.data.paths import images_under
from capsulate.data.readers.published import find_file
from capsulate.errors import CapsulateError

_TIMEOUT_SECONDS, _RETRIES = 20, 2


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str
    contents: tuple[str, ...] = ()
    """What an archive unpacks to."""
    images: int | None = None
    """How many images an archive holds, which also checks one that a user has put in place."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def is_in(self, folder: Path) -> bool:
        return all(find_file(folder, name) for name in self.contents or [self.name])


def provide(downloads: Sequence[Download], folder: Path) -> None:
    """Fetch what `folder` lacks. A file that is there already is trusted, and its reader checks its format."""
    for download in downloads:
        if download.is_in(folder):
            continue
        if not (folder / download.name).exists():
            try:
                _fetch(download, folder)
            except (OSError, ValueError) as error:
                absent = [file for file in downloads if not file.is_in(folder) and not (folder / file.name).exists()]
                raise CapsulateError(
                    f"Cannot download {download.name}: {_cause(error)}. Try again, or put these files in {folder} "
                    "(CAPSULATE_DATA chooses the folder above it):" + "".join(f"\n  {file.url}" for file in absent)
                ) from error
        if download.contents:
            _unpack(download, folder)


def _cause(error: Exception) -> str:
    response = getattr(error, "response", None)
    if response is not None:
        return f"the server answered {response.status_code}"
    if isinstance(error, OSError):
        return error.strerror if isinstance(error.strerror, str) else "the connection failed"
    return "what arrived has the wrong checksum"


def _fetch(download: Download, folder: Path) -> None:
    import pooch

    pooch.get_logger().setLevel(logging.ERROR)
    folder.mkdir(parents=True, exist_ok=True)
    console.notify(f"Downloading {download.url}")
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=2**16, timeout=_TIMEOUT_SECONDS)
    registry, urls = {download.name: download.checksum}, {download.name: download.url}
    pooch.Pooch(folder, "", registry, urls, retry_if_failed=_RETRIES).fetch(download.name, downloader=downloader)


def _unpack(download: Download, folder: Path) -> None:
    archive = folder / download.name
    try:
        with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder) as name:
            scratch = Path(name)
            if archive.suffix == ".zip":
                shutil.unpack_archive(archive, scratch)
            else:
                shutil.unpack_archive(archive, scratch, filter="data")
            if not download.is_in(scratch):
                raise ValueError(f"it lacks {' or '.join(download.contents)}")
            found = len(list(images_under(scratch)))
            if download.images not in (None, found):
                raise ValueError(f"it holds {found} images, not {download.images}")
            for content in download.contents:
                (folder / content).parent.mkdir(exist_ok=True)
                (scratch / content).replace(folder / content)
    except (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise CapsulateError(
            f"Cannot unpack {archive}: {error}. Make room if the disk is full, or else delete it to download it again."
        ) from error
