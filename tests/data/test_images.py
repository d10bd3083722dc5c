import mmcv
import numpy as np
import pytest
from labelled import orientation, photo, save
from PIL import Image

from densevit.data import decoding
from densevit.data.images import inspect_image, list_images, read_image
from densevit.errors import UserError


def test_real_photos_decode_as_in_the_hosts(shared):
    paths = list_images(shared / "data/coco/val2017")[:10] + list_images(shared / "data/ade")[-5:]
    assert len(paths) == 15
    for path in paths:
        np.testing.assert_array_equal(read_image(path), mmcv.imread(str(path)))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("value", range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, value):
    stored = np.asarray(photo())
    upright = [stored, stored[:, ::-1], stored[::-1, ::-1], stored[::-1]][(value - 1) % 4]
    if value > 4:
        turned = stored.transpose(1, 0, 2)
        upright = [turned, turned[:, ::-1], turned[::-1, ::-1], turned[::-1]][value - 5]
    path = save(stored, tmp_path / f"a{suffix}", exif=orientation(value))
    assert np.abs(read_image(path)[..., ::-1].astype(int) - upright).mean() < 6
    assert inspect_image(str(path))[:2] == upright.shape[1::-1]


def test_a_large_image_is_read_in_bands_and_a_callers_image_is_not_changed(tmp_path):
    stored = photo((900, 1300))
    with Image.open(save(stored, tmp_path / "a.png", exif=orientation(6), compress_level=1)) as image:
        np.testing.assert_array_equal(read_image(image), np.rot90(np.asarray(stored), -1)[..., ::-1])
        assert image.size == (900, 1300)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_every_mode_gives_the_same_pixels(tmp_path, mode):
    grey = photo().convert("L")
    image = (
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 257) if mode == "I;16" else grey.convert(mode)
    )
    path = save(image, tmp_path / ("a.tif" if mode == "CMYK" else "a.png"))
    np.testing.assert_array_equal(read_image(path), np.asarray(grey.convert("RGB")))


@pytest.mark.parametrize("reader", [read_image, inspect_image])
def test_unusable_files_are_named(tmp_path, monkeypatch, reader):
    whole = save(photo((300, 200)), tmp_path / "whole.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "page.jpg").write_text("<html>")
    save(np.zeros((4, 4), np.float32), tmp_path / "depth.tif")
    for name, cause in dict(cut="not a readable", page="not a readable", absent="does not exist").items():
        with pytest.raises(UserError, match=f"{name}.jpg.*{cause}"):
            reader(str(tmp_path / f"{name}.jpg"))
    with pytest.raises(UserError, match=r"1 band of float32.*densevit init"):
        read_image(str(tmp_path / "depth.tif"))
    monkeypatch.setattr(decoding, "MAX_PIXELS", 300 * 200 - 1)
    with pytest.raises(UserError, match="300x200, above the limit"):
        reader(str(tmp_path / "cut.jpg"))


def test_listing_skips_clutter_and_follows_links_once(tmp_path):
    for name in ("set/a.JPG", "set/sub/b.png", "set/._a.JPG", "set/__MACOSX/c.jpg", "elsewhere/d.jpeg"):
        save(photo(), tmp_path / name, format="PNG")
    (tmp_path / "set/sub/loop").symlink_to(tmp_path / "set")
    (tmp_path / "set/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "set")
    assert [path.name for path in list_images(tmp_path / "set")] == ["a.JPG", "d.jpeg", "b.png"]
