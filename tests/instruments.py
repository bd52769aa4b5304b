"""Writing the files that scanners, microscopes and colour-managed cameras write."""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom.dataset import Dataset
from pydicom.uid import SecondaryCaptureImageStorage

PROPHOTO = np.array([[0.7977, 0.2880, 0], [0.1352, 0.7119, 0], [0.0313, 0.0001, 0.8249]])
_SRGB = np.array([[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]])


def scenes(count, side=16):
    """Return uint8 [count, side, side]: smooth patterns, no two alike."""
    coarse = np.random.default_rng(0).integers(20, 236, (count, 4, 4), np.uint8)
    return np.stack([Image.fromarray(grid).resize((side, side), Image.Resampling.BILINEAR) for grid in coarse])


def write_classes(folder, images, labels, save):
    """Write a folder for each class. `save` gets a path without an extension, and one image."""
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(folder, str(label)).mkdir(parents=True, exist_ok=True)
        save(Path(folder, str(label), str(index)), image)
    return Path(folder)


def write_dicom(path, values, photometric="MONOCHROME2", bits=None, **elements):
    dataset = Dataset()
    dataset.SOPClassUID = SecondaryCaptureImageStorage
    dataset.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    dataset.update(elements)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_deep_png(path, values, profile=None):
    """Write uint16 [H, W, 2 to 4] by the specification of PNG, with no library."""
    height, width, bands = values.shape
    chunks = {b"IHDR": struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[bands], 0, 0, 0)}
    if profile:
        chunks[b"iCCP"] = b"wide\0\0" + zlib.compress(profile)
    chunks[b"IDAT"] = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values.astype(">u2")))
    chunks[b"IEND"] = b""
    content = b"\x89PNG\r\n\x1a\n"
    for tag, data in chunks.items():
        content += struct.pack(">I", len(data)) + tag + data + struct.pack(">I", zlib.crc32(tag + data))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return path


def prophoto_profile():
    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    white, curve = xyz((0.9642, 1, 0.8249)), b"curv\0\0\0\0" + struct.pack(">IHH", 1, round(1.8 * 256), 0)
    tags = {b"wtpt": white, b"rTRC": curve, b"gTRC": curve, b"bTRC": curve}
    tags |= dict(zip((b"rXYZ", b"gXYZ", b"bXYZ"), map(xyz, PROPHOTO), strict=True))
    index, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for tag, content in tags.items():
        index += tag + struct.pack(">II", offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI", offset, 0x02100000) + b"mntrRGB XYZ " + bytes(12) + b"acsp" + bytes(28) + white[8:]
    return header.ljust(128, b"\0") + index + b"".join(tags.values())


def as_prophoto(srgb):
    """Return sRGB bytes [..., 3] as ProPhoto RGB from 0 to 1, by the published formulas."""
    levels = srgb / 255
    linear = np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)
    return (linear @ _SRGB @ np.linalg.inv(PROPHOTO)).clip(0, 1) ** (1 / 1.8)
