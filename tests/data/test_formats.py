"""Each reader gives the values that were written, or the true cause why it cannot."""

import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from instruments import as_prophoto, prophoto_profile, write_deep_png, write_dicom
from PIL import Image, ImageCms

from capsulate.data.formats import base
from capsulate.data.formats.base import UnreadableImageError
from capsulate.data.formats.dicom import patient_key
from capsulate.data.formats.opening import open_image
from capsulate.data.formats.profiles import changes_colours, to_srgb

SAMPLES = Path(pydicom.__file__).with_name("data") / "test_files"  # By path, since asking pydicom may download.


def read(path, pages="auto"):
    with open_image(path) as file:
        values = file.read(pages).values
        assert values.shape[:2] == (file.header.height, file.header.width)
        return values


def header_of(path):
    with open_image(path) as file:
        return file.header


def random_values(dtype, *shape):
    random = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return random.normal(0, 1000, shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize("bands", [1, 3, 4, 7])
@pytest.mark.parametrize("options", [{}, {"compression": "lzw", "byteorder": ">", "tile": (16, 16), "metadata": None}])
def test_a_tiff_of_any_type_and_bands(dtype, bands, options):
    values = random_values(dtype, 20, 18, bands)
    layout = {"planarconfig": "contig"} if bands > 1 else {}
    tifffile.imwrite(
        "a.tif", values.squeeze(), photometric="rgb" if bands in (3, 4) else "minisblack", **layout, **options
    )
    np.testing.assert_array_equal(read("a.tif"), values)
    assert (header_of("a.tif").bands, header_of("a.tif").deep) == (bands, dtype != "u1")


def test_bands_in_planes_and_bands_that_tifffile_took_for_columns():
    values = random_values("u2", 20, 18, 5)
    tifffile.imwrite("planes.tif", values.transpose(2, 0, 1), planarconfig="separate", photometric="minisblack")
    tifffile.imwrite("careless.tif", values)
    for name in "planes.tif", "careless.tif":
        np.testing.assert_array_equal(read(name), values)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_plain_one(noise, orientation):
    values, tag = noise(6, 9, 3), [(274, "H", 1, orientation)]
    tifffile.imwrite("plain.tif", values, extratags=tag)
    tifffile.imwrite("deep.tif", values.astype(np.float32), photometric="rgb", extratags=tag)
    np.testing.assert_array_equal(read("deep.tif"), read("plain.tif"))


def write_by_pillow(path, pages):
    first, *others = map(Image.fromarray, pages)
    first.save(path, "TIFF", save_all=True, append_images=others)


def write_page_by_page(path, pages):
    for page in pages:
        tifffile.imwrite(path, page, append=True)


def write_for_imagej(path, pages):
    tifffile.imwrite(path, pages, imagej=True, metadata={"axes": "ZYX"})


@pytest.mark.parametrize("write", [write_by_pillow, write_page_by_page, write_for_imagej, write_dicom])
def test_pages_are_chosen_or_combined(write):
    pages = random_values("u2", 5, 6, 9)
    write("stack", pages)
    assert header_of("stack").is_stack == (write in (write_for_imagej, write_dicom))
    expected = {"first": pages[0], 4: pages[3], "max": pages.max(0), "mean": pages.mean(0)}
    for choice, values in expected.items():
        np.testing.assert_array_equal(read("stack", choice)[..., 0], values)
    np.testing.assert_array_equal(read("stack", "channels"), pages.transpose(1, 2, 0))
    with pytest.raises(UnreadableImageError, match=r"stack of 5 pages.*--pages"):
        read("stack")
    with pytest.raises(UnreadableImageError, match="no page 6"):
        read("stack", 6)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_a_projection_keeps_named_channels(kind):
    values = random_values("u2", 4, 2, 6, 9)
    tifffile.imwrite("a.tif", values, metadata={"axes": "ZCYX"}, **{kind: True})
    np.testing.assert_array_equal(read("a.tif", "max"), values.max(0).transpose(1, 2, 0))


def test_a_thumbnail_is_no_page(noise):
    values = noise(8, 12, 3)
    with tifffile.TiffWriter("a.tif") as file:
        file.write(values[::2, ::2], subfiletype=1, metadata=None)
        file.write(values, metadata=None)
    np.testing.assert_array_equal(read("a.tif"), values)


def test_a_huge_stack_is_refused_from_its_header():
    tifffile.imwrite("long.tif", np.zeros((base.MAX_PAGES + 1, 1, 8), np.uint8), metadata=None)
    write_dicom("large.dcm", np.zeros((2, 2), np.uint16), Rows=4000, Columns=4000, NumberOfFrames=40)
    with pytest.raises(UnreadableImageError, match="more than 2,000 pages"):
        header_of("long.tif")
    with pytest.raises(UnreadableImageError, match="more than 500 million values"):
        header_of("large.dcm")


@pytest.mark.parametrize("bands", [2, 3, 4])
def test_a_deep_png_keeps_its_low_bytes(bands):
    values = random_values("u2", 6, 9, bands)
    np.testing.assert_array_equal(read(write_deep_png("a.png", values)), values)


def test_deep_ppm_and_jpeg_2000_keep_their_low_bytes():
    values = random_values("u2", 6, 9, 3)
    Path("a.ppm").write_bytes(b"P6 9 6 65535\n" + values.astype(">u2").tobytes())
    Path("a.jp2").write_bytes(imagecodecs.jpeg2k_encode(values, reversible=True, codecformat="jp2"))
    for name in "a.ppm", "a.jp2":
        np.testing.assert_array_equal(read(name), values)


def test_a_profile_is_applied_at_any_depth(noise):
    srgb = noise(6, 9, 3) // 2 + 60
    wide, profile = as_prophoto(srgb), prophoto_profile()
    plain = to_srgb(Image.fromarray((wide * 255).round().astype(np.uint8)), profile)
    np.testing.assert_allclose(plain, srgb, atol=5)
    deep = (wide * 65535).round().astype(np.uint16)
    tifffile.imwrite("a.tif", deep, iccprofile=profile)
    for name in "a.tif", write_deep_png("a.png", deep, profile):
        np.testing.assert_allclose(read(name) / 257, srgb, atol=1)


def test_srgb_and_damaged_profiles_change_nothing():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert not any(map(changes_colours, [srgb, imagecodecs.cms_profile("srgb"), srgb[:140], b"junk", None]))


def test_dicom_is_rescaled_and_monochrome1_is_mirrored_about_its_depth():
    stored = random_values("u2", 6, 9) >> 6
    write_dicom("ct.dcm", stored, RescaleSlope=2, RescaleIntercept=-1024)
    write_dicom("film.dcm", stored, "MONOCHROME1", bits=12)
    np.testing.assert_array_equal(read("ct.dcm")[..., 0], 2.0 * stored - 1024)
    np.testing.assert_array_equal(read("film.dcm")[..., 0], 4095 - stored)


@pytest.mark.parametrize(
    "name", ["CT_small", "MR_small_bigendian", "JPEG2000", "SC_rgb_jpeg_dcmtk", "SC_rgb_rle_16bit"]
)
def test_real_dicom_files_have_the_values_of_pydicom(name):
    dataset = pydicom.dcmread(SAMPLES / f"{name}.dcm")
    expected = dataset.pixel_array + float(dataset.get("RescaleIntercept", 0))
    np.testing.assert_array_equal(read(SAMPLES / f"{name}.dcm").squeeze(), expected)


@pytest.mark.parametrize(
    ("name", "plain"), [("MR_small_jpeg_ls_lossless", "MR_small"), ("SC_rgb_jpeg_gdcm", "SC_rgb_rle")]
)
def test_lossless_jpeg_in_dicom_equals_its_plain_twin(name, plain):
    np.testing.assert_array_equal(
        read(SAMPLES / f"{name}.dcm").squeeze(), pydicom.dcmread(SAMPLES / f"{plain}.dcm").pixel_array
    )


@pytest.mark.parametrize(
    ("name", "cause"), [("MR_truncated", "truncated"), ("rtplan", "without an image"), ("badVR", "header is damaged")]
)
def test_a_dicom_file_of_no_use_gets_its_cause_and_nothing_of_its_header(name, cause, recwarn, caplog):
    with pytest.raises(UnreadableImageError, match=cause) as refusal:
        read(SAMPLES / f"{name}.dcm")
    assert "1A" not in refusal.value.reason  # the bad value in one of these headers
    assert refusal.value.__cause__ is None
    assert not recwarn.list + caplog.records


def test_a_patients_key_is_shared_by_their_files_and_hides_the_id(noise):
    patients = {"a.dcm": "P-1701", "IM0001": "P-1701 ", "c.dcm": "P-1702", "d.dcm": ""}
    keys = [patient_key(write_dicom(name, noise(4, 4), PatientID=patient)) for name, patient in patients.items()]
    assert keys[0] == keys[1] != keys[2]
    assert "1701" not in keys[0]
    assert keys[3] is None
    Image.new("L", (4, 4)).save("a.png")
    Path("junk.dcm").write_bytes(noise(300).tobytes())
    assert [patient_key(name) for name in ("a.png", "junk.dcm", "absent.dcm")] == [None] * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"\x89PNG\r\n\x1a\n\0", "damaged or truncated"),
        (b"II*\0\xff\xff\0\0", "damaged or truncated TIFF"),
    ],
)
def test_what_is_no_image_is_called_what_it_is(content, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        read(content)


@pytest.mark.parametrize("package", ["pydicom", "imagecodecs"])
def test_a_missing_package_is_named_with_its_extra(monkeypatch, package):
    values = random_values("u2", 4, 4, 3)
    path = write_dicom("a.dcm", values, "RGB") if package == "pydicom" else write_deep_png("a.png", values)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UnreadableImageError, match=rf"needs {package}.*capsulate\[instruments\]"):
        read(path)
