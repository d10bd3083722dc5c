"""Padding in a segmentor's test pipeline. mmseg would squeeze it into the prediction with the picture."""

from typing import Any

from mmcv import transforms

from densevit.registry import TRANSFORMS

_MIRRORED = {"horizontal": (1,), "vertical": (0,), "diagonal": (0, 1)}  # the axes


@TRANSFORMS.register_module()
class Pad(transforms.Pad):
    """Notes where the picture is, for `densevit.PackSegInputs`. Labels stay whole, as predictions will be.

    Unless a fill is stated, it repeats the edge. A black border misleads a model that never saw one.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        if not options.keys() & {"pad_val", "padding_mode"}:
            options.update(padding_mode="edge", pad_val=dict(img=0.0))  # a float suits any number of bands
        super().__init__(*args, **options)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        before, spans = results["img"].shape[:2], _spans(results)
        self._pad_img(results)
        shares = [old / new for old, new in zip(before, results["img"].shape, strict=False)]
        spans = [(start * share, stop * share) for (start, stop), share in zip(spans, shares, strict=True)]
        results["picture"] = spans, _mirrored(results)
        return results


def padding_of(results: dict[str, Any]) -> tuple[int, int, int, int]:
    """Left, right, top and bottom, in pixels of the image as it is now."""
    (top, bottom), (left, right) = (
        (round(start * side), side - round(stop * side))
        for (start, stop), side in zip(_spans(results), results["img"].shape, strict=False)
    )
    return left, right, top, bottom


def _spans(results: dict[str, Any]) -> list[tuple[float, float]]:
    """Where the picture starts and stops on each axis, as shares of the image, which resizing keeps."""
    spans, then = results.get("picture", ([(0.0, 1.0)] * 2, ()))
    since = set(then) ^ set(_mirrored(results)) if "picture" in results else ()
    return [(1 - b, 1 - a) if axis in since else (a, b) for axis, (a, b) in enumerate(spans)]


def _mirrored(results: dict[str, Any]) -> tuple[int, ...]:
    return _MIRRORED[results["flip_direction"]] if results.get("flip") else ()
