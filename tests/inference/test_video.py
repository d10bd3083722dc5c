"""Videos, batches and probabilities."""

import json
import weakref
from fractions import Fraction
from random import Random

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from tiny_backbones import TINY
from tiny_runs import detr_config, mask_rcnn_config
from untrained import save_untrained

import densevit
from densevit.cli import main
from densevit.configure.loading import load_config
from densevit.data.scenes import draw_scene
from densevit.errors import UserError
from densevit.inference.batching import MOST_IMAGES, batches
from densevit.inference.folders import THREADS
from densevit.inference.outputs import plan
from densevit.inference.video import Video

TIMES = [0, 0.04, 0.08, 0.5, 0.54]  # as phones do, at an uneven rate


def scenes(count, size=(91, 71)):
    return [np.asarray(draw_scene(Random(seed), size)[0]) for seed in range(count)]


def film(path, pictures, times=TIMES, rotation=0, codec="png", **flips):
    """Without loss."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 25, time_base=Fraction(1, 100))
        stream.height, stream.width, stream.pix_fmt = *pictures[0].shape[:2], "rgb24"
        if rotation or flips:
            stream.set_display_rotation(rotation, **flips)
        for picture, time in zip(pictures, times, strict=False):
            frame = av.VideoFrame.from_ndarray(picture)
            frame.pts, frame.time_base = round(100 * time), Fraction(1, 100)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def predict(*words, out):
    main([str(word) for word in ("predict", *words, "--out", out, "--device", "cpu")])
    return json.loads((out / "results.json").read_text())


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_untrained(load_config("demo"), tmp_path_factory.mktemp("weights") / "w.pth")


@pytest.fixture(scope="module")
def segmentor(weights):
    return densevit.Predictor("demo", weights, "cpu")


@pytest.mark.parametrize("threads", THREADS.values())
def test_a_video_gives_a_video_and_each_frames_results(weights, segmentor, tmp_path, monkeypatch, threads):
    monkeypatch.setitem(THREADS, "cpu", threads)
    pictures, out = scenes(5), tmp_path / "out"
    records = predict("demo", weights, film(tmp_path / "a:b %d.MOV", pictures), "--labels", "yolo", out=out)
    assert [(record["frame"], record["time"]) for record in records] == [*enumerate(TIMES)]
    assert len([*out.glob("prelabels/images/train/*.jpg")]) == len([*out.glob("prelabels/labels/*/*")]) == 5
    shown = [*Video(out / records[0]["overlay"])]
    assert [frame.time for frame in shown] == pytest.approx(TIMES)
    for record, result, picture, frame in zip(records, segmentor(pictures), pictures, shown, strict=True):
        assert np.array_equal(Image.open(out / record["labels"]), result.labels)
        expected = result.draw(picture).resize(frame.image.shape[1::-1])
        assert abs(frame.image - np.asarray(expected, float)).mean() < 8


def test_each_frame_is_an_image_of_its_own_in_a_detectors_results(tmp_path):
    config = detr_config(tmp_path)
    weights, videos = save_untrained(load_config(config), tmp_path / "w.pth"), tmp_path / "videos"
    videos.mkdir()
    for name in ("1.mov", "2.mov"):
        film(videos / name, scenes(2))
    records = predict(config, weights, videos, tmp_path / "data" / "val2017", out=tmp_path / "out")
    frames = {(record["file_name"], record.get("frame")) for record in records}
    assert len(frames) == len({record["image_id"] for record in records}) == 2 + 2 + 3


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_frames_are_turned_as_opencv_turns_them(tmp_path, rotation):
    path = film(tmp_path / "phone.mov", scenes(1), rotation=rotation)
    (frame,) = Video(path)
    assert np.array_equal(frame.image, cv2.VideoCapture(str(path)).read()[1][..., ::-1])
    assert not np.array_equal(frame.image, scenes(1)[0])


def test_bad_videos_are_reported_and_their_good_frames_kept(weights, tmp_path, capsys):
    content = film(tmp_path / "broken.mov", scenes(5)).read_bytes()
    last = content.rindex(b"IHDR")
    (tmp_path / "broken.mov").write_bytes(content[:last] + bytes(200) + content[last + 200 :])
    (tmp_path / "text.mp4").write_text("no video")
    with pytest.raises(SystemExit, match="2 skipped"):
        predict("demo", weights, tmp_path, out=tmp_path / "out")
    assert capsys.readouterr().err.count("cannot be decoded") == 2
    assert len(json.loads((tmp_path / "out" / "results.json").read_text())) == 4
    assert len([*Video(tmp_path / "out" / "overlays" / "broken.mp4")]) == 4


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_a_video_that_is_cut_off_is_an_error_after_its_frames(tmp_path, suffix):
    path, frames = film(tmp_path / f"a.{suffix}", scenes(8), range(8), codec="libx264rgb"), []
    assert len([*Video(path)]) == 8
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 5])
    with pytest.raises(UserError, match=r"cut off at .* of 7\.0 s"):
        frames.extend(Video(path))
    assert 0 < len(frames) < 8


def test_metadata_need_not_be_utf8(tmp_path):
    content = film(path := tmp_path / "a.mkv", scenes(1), codec="libx264rgb").read_bytes()
    path.write_bytes(content.replace(b"Lavf", b"L\xe4vf"))
    assert b"Lavf" in content and len([*Video(path)]) == 1


def test_sound_may_outlast_the_pictures(tmp_path):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as file:
        pictures = file.add_stream("libx264", 25, width=32, height=32)
        sound = file.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.int16), layout="mono")
        silence.sample_rate, silence.pts = 8000, 0
        file.mux([*pictures.encode(av.VideoFrame(32, 32)), *pictures.encode(), *sound.encode(silence)])
    assert len([*Video(path)]) == 1


@pytest.mark.parametrize("rotation", [0, 90, -90, 180])
@pytest.mark.parametrize("axis", [0, 1])
def test_frames_are_mirrored_as_the_file_says(tmp_path, rotation, axis):
    flips = dict(vflip=axis == 0, hflip=axis == 1)
    (frame,) = Video(film(tmp_path / "selfie.mov", scenes(1), rotation=rotation, **flips))
    assert np.array_equal(frame.image, np.flip(np.rot90(scenes(1)[0], rotation // 90), axis))


def test_a_videos_frames_keep_clear_of_a_folder_of_its_name(tmp_path):
    (tmp_path / "clip").mkdir()
    for name in ("clip/000000.png", "clip.mp4"):
        (tmp_path / name).touch()
    assert [job.name for job in plan([tmp_path], tmp_path / "out")] == ["clip/000000"]
    assert [job.name for job in plan([tmp_path, tmp_path / "clip.mp4"], tmp_path / "out")][1] == "clip-2"


def test_frames_are_let_go_as_they_are_done(segmentor, tmp_path, monkeypatch):
    monkeypatch.setattr("densevit.inference.batching.MOST_IMAGES", 2)
    path, seen = film(tmp_path / "long.mov", scenes(1) * 12, np.arange(12) / 25), []
    for frame, result in segmentor.video(path):
        seen.append(weakref.ref(frame.image))
        assert result.frame == len(seen) - 1 and sum(each() is not None for each in seen) <= 4
    assert len(seen) == 12


def test_large_photos_are_not_held_together():
    photo, icon = (np.broadcast_to(0, (side, side, 3)) for side in (3000, 32))
    sizes = [*map(len, batches(enumerate([photo, photo, *[icon] * 40]), lambda pixels: MOST_IMAGES))]
    assert sizes == [1, 1, 32, 8]


@pytest.mark.parametrize("kind", ["segmentor", "mask_rcnn", "classifier"])
def test_batches_give_each_images_own_result(kind, tmp_path):
    tiny = {"model.backbone.arch": dict(TINY["swin"], _delete_=True)}
    config = load_config(
        *dict(segmentor=["demo"], classifier=["swin_tiny_imagenet", tiny]).get(kind)
        or [mask_rcnn_config(tmp_path)]
    )
    predictor, passes = densevit.Predictor(config, save_untrained(config, tmp_path / "w.pth"), "cpu"), []
    predictor.model.backbone.register_forward_pre_hook(lambda module, inputs: passes.append(len(inputs[0])))
    first, second, third = scenes(3)
    pictures = [first, second[:, :40], third, first.repeat(2, 0).repeat(2, 1)]
    together = predictor(pictures)
    assert max(passes) > 1 and sum(passes) == 4
    for picture, result in zip(pictures, together, strict=True):
        alone = predictor(picture)
        assert (result.labels == alone.labels).mean() > 0.999
        for name in {"scores", "boxes"} & vars(alone).keys():
            assert np.allclose(getattr(result, name), getattr(alone, name), atol=1e-3)
        if kind == "mask_rcnn":
            assert (np.array(result.masks) != np.array(alone.masks)).sum() <= 1e-3 * np.sum(alone.masks)


def test_probabilities_are_mmsegs_and_follow_windows_and_regions(weights, segmentor, monkeypatch):
    (picture,) = scenes(1, (192, 96))
    with pytest.raises(UserError, match="probabilities=True"):
        _ = segmentor(picture).probabilities
    result = segmentor(picture, probabilities=True)
    assert np.allclose(result.probabilities.sum(0), 1, atol=1e-5)
    assert (result.probabilities.argmax(0) == result.labels).mean() > 0.999
    assert np.array_equal(result[3:9, 5:].probabilities, result.probabilities[:, 3:9, 5:])

    halves = [each.probabilities for each in segmentor(np.hsplit(picture, 2), probabilities=True)]
    windows = densevit.Predictor("demo", weights, "cpu", window=96, overlap=0)
    assert np.allclose(windows(picture, probabilities=True).probabilities, np.dstack(halves), atol=1e-5)
    host = densevit.Predictor("demo", weights, "cpu", cfg_options={"model.type": "EncoderDecoder"})
    assert np.allclose(host(picture, probabilities=True).probabilities, result.probabilities, atol=1e-4)

    monkeypatch.setattr("densevit.tasks.segmentation.label_map.MOST_PROBABILITIES", halves[0].size)
    for predictor in (segmentor, windows):
        with pytest.raises(UserError, match="Predict a smaller image"):
            predictor(picture, probabilities=True)
