"""Images of more than 8 bits or three bands, and transparent ones."""

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from labelled import orientation, photo, save
from PIL import Image

from densevit.data import decoding
from densevit.data.decoding import open_image
from densevit.data.image_kind import ImageKind
from densevit.data.images import inspect_image, list_images, read_image
from densevit.data.inputs import read_input
from densevit.data.value_range import usual_range
from densevit.errors import UserError

GREY = dict(photometric="minisblack")
TWELVE_BITS = ImageKind(3, "uint16", 0, 4096)


def noise(bands, size=(37, 50)):
    return np.random.default_rng(0).integers(256, size=(*size, bands), dtype=np.uint8)


def tiff(path, values, **options):
    tifffile.imwrite(path, values, **options)
    return path


@given(
    bands=st.sampled_from([1, 2, 3, 4, 5, 13]),
    dtype=st.sampled_from(["uint16", "int16", "uint32", "float32", "float64"]),
    layout=st.sampled_from(["contig", "separate", "pages"]),
    compression=st.sampled_from([None, "lzw", "deflate", "zstd", "packbits"]),
    options=st.sampled_from([{}, dict(tile=(16, 32)), dict(byteorder=">"), dict(bigtiff=True)]),
)
def test_every_layout_gives_the_same_levels(tmp_path_factory, bands, dtype, layout, compression, options):
    levels = noise(bands)
    values = (1000 + 8 * levels.astype(int)).astype(dtype)
    stored = values if layout == "contig" else values.transpose(2, 0, 1)
    planes = {} if layout == "pages" or bands == 1 else dict(planarconfig=layout)
    path = tmp_path_factory.mktemp("tiff") / "a.tif"
    tiff(path, stored.squeeze(), compression=compression, **GREY, **planes, **options)
    expected = {1: levels.repeat(3, 2), 3: levels[..., ::-1]}.get(bands, levels)
    for source in (path, values):
        np.testing.assert_array_equal(read_input(source, ImageKind(bands, dtype, 1000, 3048)), expected)


def test_overviews_masks_and_thumbnails_are_not_bands(tmp_path):
    levels = noise(2)
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(noise(3, (8, 8)), photometric="rgb")
        file.write(levels[..., 0])
        file.write(np.ones((37, 50), bool), photometric="mask", subfiletype=4)
        file.write(levels[::2, ::2, 0], subfiletype=1)
        file.write(levels[..., 1])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", ImageKind(2)), levels)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bit_colour_needs_a_range_only_if_it_would_be_black(tmp_path, suffix):
    levels, path = noise(3), str(tmp_path / f"a{suffix}")
    for wide in (levels * np.uint16(257), levels * np.uint16(256) + 77, (levels // 64) * np.uint16(257)):
        cv2.imwrite(path, wide)
        np.testing.assert_array_equal(read_image(path), wide >> 8)
    dim = levels * np.uint16(16)
    dim[0, 0] = 65535
    cv2.imwrite(path, dim)
    np.testing.assert_array_equal(read_image(path, TWELVE_BITS)[1:], levels[1:])
    with pytest.raises(UserError, match=r"values from 0 to 4080.*densevit init"):
        read_image(path)


def test_an_image_of_another_kind_is_refused(tmp_path):
    fine = np.random.default_rng(0).random((37, 50, 3))
    reflectance, thermal = ImageKind(3, "float32", 0, 10000), ImageKind(1, "uint16", 29400, 29580)
    for image, kind, cause in [
        (photo(), TWELVE_BITS, "3 bands of uint8, and the model takes 3 bands of uint16"),
        (photo().convert("RGBA"), ImageKind(4), "3 bands of uint8"),
        (tiff(tmp_path / "pages.tif", noise(3).transpose(2, 0, 1), **GREY), None, "as pages"),
        (noise(3).transpose(2, 0, 1), TWELVE_BITS, r"\(H, W, 3\)"),
        (fine, TWELVE_BITS, "float64"),
        (fine, reflectance, "takes 0 to 10000"),
        ((65535 * fine).astype(np.uint16), TWELVE_BITS, "takes 0 to 4096"),
        ((4095 * fine).astype(np.uint16), ImageKind(3, "uint16", 0, 65536), "takes 0 to 65536"),
        ((4095 * fine[..., 0]).astype(np.uint16), thermal, "takes 29400 to 29580"),
    ]:
        with pytest.raises(UserError, match=cause):
            read_input(image, kind)
    assert read_input((60 * fine).astype(np.uint16), TWELVE_BITS).max() == 3  # a dark frame
    assert not read_input(np.full((4, 4, 3), np.nan), reflectance).any()


@pytest.mark.parametrize("fill", [-9999, 0, 65535, -3.4e38, 1e20])
def test_the_range_leaves_out_fills_and_hot_pixels(fill):
    random = np.random.default_rng(0)
    values = np.r_[random.integers(29400, 29581, 20000), [fill] * 30000, random.integers(4e4, 6e4, 10)]
    low, high, _ = usual_range(values)
    assert 29350 < low <= 29400 and 29580 <= high < 29630


def test_a_few_spots_on_a_flat_ground_set_the_range():
    assert usual_range(np.r_[[100] * 9999, 3000])[:2] == (100, 3000)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp", "wide.png", "wide.tif", "grey.png", "array"])
def test_transparency_shows_white(tmp_path, name):
    ink = noise(4)
    ink[:5, :, 3], ink[5:20, :, 3] = 0, 255
    ink[..., :3] = ink[..., :1] if name == "grey.png" else ink[..., :3]
    source = tmp_path / name
    if name.startswith("wide"):
        cv2.imwrite(str(source), ink[..., [2, 1, 0, 3]] * np.uint16(257))
    elif name != "array":
        Image.fromarray(ink).convert("LA" if name == "grey.png" else "RGBA").save(source, lossless=True)
    cover = ink[..., 3:] / 255
    seen = read_input(ink if name == "array" else source)[..., ::-1]
    assert np.abs(seen - (ink[..., :3] * cover + 255 * (1 - cover))).max() < 1


def test_a_transparent_palette_entry_and_one_ink_show_white(tmp_path):
    image = photo().convert("P")
    hole = np.asarray(image) == image.getpixel((0, 0))
    assert (
        read_image(save(image, tmp_path / "a.gif", transparency=image.getpixel((0, 0))))[hole] == 255
    ).all()
    ink = noise(4) * np.uint8([0, 0, 0, 1])
    np.testing.assert_array_equal(read_image(save(ink, tmp_path / "a.tif"))[..., 0], 255 - ink[..., 3])


@pytest.mark.parametrize("marked", ["unspecified", "unassalpha"])
def test_a_fourth_band_of_measurements_stays_a_band(tmp_path, marked):
    path = tiff(tmp_path / "a.tif", levels := noise(4), photometric="rgb", extrasamples=[marked])
    assert inspect_image(str(path))[3][0] == 4
    np.testing.assert_array_equal(read_image(path, ImageKind(4)), levels)
    np.testing.assert_array_equal(read_image(path), levels[..., 2::-1])


@pytest.mark.parametrize("full", [255, 65535])
@pytest.mark.parametrize("hidden", [0, 10])
def test_alpha_after_any_bands_is_no_band(tmp_path, full, hidden):
    levels, alpha = noise(5), np.full((37, 50), full, np.uint16)
    alpha[:hidden] = 0
    extras = dict(planarconfig="contig", extrasamples=["unspecified"] * 4 + ["unassalpha"])
    path = tiff(tmp_path / "a.tif", np.dstack([levels * np.uint16(16), alpha]), **GREY, **extras)
    levels[:hidden] = 255
    assert inspect_image(str(path))[3][0] == 5
    np.testing.assert_array_equal(read_image(path, ImageKind(5, "uint16", 0, 4096)), levels)


@pytest.mark.parametrize("fill", [300, -3.4e38])
def test_a_tagged_fill_is_not_in_the_range(tmp_path, fill):
    values = np.float32([[0, 0.5, 1, np.nan, np.inf, fill]])
    path = tiff(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, str(fill))])
    assert inspect_image(str(path))[3][4:6] == ((0,), (1,))


@pytest.mark.parametrize("mode", ["L", "P", "I;16"])
@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_sideways_files_of_one_band_are_upright(tmp_path, mode, suffix):
    levels = noise(1)[..., 0]
    turned = np.rot90(levels).copy()
    image = (
        Image.fromarray(turned * np.uint16(257)) if mode == "I;16" else Image.fromarray(turned).convert(mode)
    )
    path = save(image, tmp_path / f"a{suffix}", exif=orientation(6))
    np.testing.assert_array_equal(read_image(path)[..., 0], levels)
    assert inspect_image(str(path))[:2] == (50, 37)
    if suffix == ".tif":
        with open_image(path) as opened:
            np.testing.assert_array_equal(np.asarray(opened) % 256 if mode == "I;16" else opened, levels)


def test_avif_is_listed_and_read_upright(tmp_path):
    path = save(photo(), tmp_path / "a.avif", quality=95, exif=orientation(6))
    assert list_images(tmp_path) == [path]
    assert np.abs(read_image(path)[..., ::-1] - np.rot90(np.asarray(photo(), int), -1)).mean() < 4
    assert inspect_image(str(path))[:2] == photo().size[::-1]


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_PIXELS", 37 * 50 - 1), ("MAX_BANDS", 4), ("MAX_BYTES", 9000)]
)
def test_limits_hold_before_decoding(tmp_path, monkeypatch, limit, value):
    path = tiff(tmp_path / "a.tif", noise(5).transpose(2, 0, 1), **GREY)
    monkeypatch.setattr(decoding, limit, value)
    monkeypatch.delattr(tifffile.TiffPage, "asarray")
    with pytest.raises(UserError, match="the limit"):
        read_image(path, ImageKind(5))


@pytest.mark.parametrize("compression", [None, "lzw", "deflate"])
def test_a_cut_off_tiff_is_named(tmp_path, compression):
    path = tiff(tmp_path / "a.tif", noise(3) * np.uint16(16), compression=compression)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(UserError, match=r"a\.tif is not a readable image"):
        read_image(path, TWELVE_BITS)
