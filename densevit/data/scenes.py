"""Generated landscapes in ADE20K's layout, for the demo and for tests.

Houses, trees, cars and balloons take their colours from one list, so only shape and context tell them apart.
"""

import os
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image, ImageColor, ImageDraw

CLASSES = ("sky", "field", "road", "house", "tree", "car", "balloon")

_PAINTS = ("#d9574a", "#ee9b45", "#ecc94f", "#4f9d69", "#2f8f9d", "#d77fa1", "#7d6bb0")
_SKIES = (("#6fb1e8", "#dff0fa"), ("#8d8fd0", "#fcd5b5"), ("#7cc4c9", "#f7f0d0"), ("#a5b8cf", "#f2e4e4"))
_FIELDS = ("#9cc471", "#c5cc7a", "#e0c583", "#84b896", "#dde6ee")
_ROADS = ("#6b7080", "#8c8580", "#a8937a")
_DARK, _WOOD, _LIGHT = "#33384a", "#6b4a38", "#fbf5e6"
_OVERSAMPLING = 2  # drawn larger and then reduced, which smooths the edges


def write_scenes(
    root: str | os.PathLike[str],
    train: int = 8,
    val: int = 4,
    size: tuple[int, int] = (96, 96),
    seed: int = 0,
) -> Path:
    """Writes images/ and annotations/, each with training/ and validation/, and returns `root`.

    `size` is (width, height). As in ADE20K, label 0 is unlabelled and label n is `CLASSES[n - 1]`.
    """
    root = Path(root)
    for split, count in (("training", train), ("validation", val)):
        for kind in ("images", "annotations"):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            name = f"{split}_{index:05d}"
            image, labels = draw_scene(Random(f"{seed} {name}"), size)
            image.save(root / "images" / split / f"{name}.jpg", quality=95)
            labels.save(root / "annotations" / split / f"{name}.png")
    return root


def draw_scene(random: Random, size: tuple[int, int]) -> tuple[Image.Image, Image.Image]:
    """A picture and its label map. Things are drawn from the back to the front."""
    canvas = _Canvas(size, *random.choice(_SKIES))
    horizon = random.uniform(0.42, 0.56)
    kerb = horizon + random.uniform(0.2, 0.26)

    def places(count: int) -> list[float]:
        return [(slot + random.uniform(0.3, 0.7)) / count for slot in range(count)]

    for x in places(random.randint(1, 2)):
        _cloud(canvas.at(x, random.uniform(0.08, 0.3), random.uniform(0.15, 0.3)))
    field = random.choice(_FIELDS)
    for level, colour in ((horizon, _shade(field, 0.88)), (horizon + 0.1, field)):
        canvas.below("field", colour, level, 0.04, random.uniform(0, 7))
    for x in random.sample(places(3), random.randint(1, 2)):
        _balloon(canvas.at(x, random.uniform(0.3, 0.4), random.uniform(0.24, 0.34)), random.choice(_PAINTS))
    buildings = [_house, _tree, random.choice([_house, _tree])]
    for x, thing in zip(places(3), random.sample(buildings, 3), strict=True):
        foot = kerb - random.uniform(0.02, 0.07)
        thing(canvas.at(x, foot, random.uniform(0.28, 0.38)), random.choice(_PAINTS))
    bend = random.uniform(0, 7)
    canvas.below("road", random.choice(_ROADS), kerb, 0.015, bend)
    canvas.below("field", field, kerb + 0.2, 0.015, bend)
    for x in random.sample(places(2), random.randint(1, 2)):
        foot = kerb + random.uniform(0.12, 0.17)
        _car(canvas.at(x, foot, random.uniform(0.3, 0.38), random.random() < 0.5), random.choice(_PAINTS))
    _post(canvas.at(random.random(), 1, 0.1))
    return canvas.image.reduce(_OVERSAMPLING), canvas.labels.resize(size, Image.Resampling.NEAREST)


class _Canvas:
    """Paints each shape into the picture and its class into the label map."""

    def __init__(self, size: tuple[int, int], zenith: str, haze: str) -> None:
        self.width, self.height = (side * _OVERSAMPLING for side in size)
        sky = np.linspace(ImageColor.getrgb(zenith), ImageColor.getrgb(haze), 64).astype(np.uint8)
        self.image = Image.fromarray(np.concatenate([sky, sky[::-1]])[:, None])
        self.image = self.image.resize((self.width, self.height), Image.Resampling.BILINEAR)
        self.labels = Image.new("L", self.image.size, _label("sky"))
        self.origin, self.unit = np.zeros(2), np.ones(2)

    def at(self, x: float, y: float, scale: float, mirrored: bool = False) -> "_Canvas":
        """Sets where the next thing stands, in shares of the picture. Its own y axis points up."""
        unit = scale * min(self.width, self.height)
        self.origin = np.array([x * self.width, y * self.height])
        self.unit = np.array([-unit if mirrored else unit, -unit])
        return self

    def polygon(self, name: str | None, colour: str, *points: tuple[float, float]) -> None:
        self._fill(name, colour, self.origin + self.unit * points)

    def box(
        self, name: str | None, colour: str, left: float, bottom: float, right: float, top: float
    ) -> None:
        self.polygon(name, colour, (left, bottom), (right, bottom), (right, top), (left, top))

    def oval(self, name: str, colour: str, x: float, y: float, across: float, up: float) -> None:
        turn = np.linspace(0, 2 * np.pi, 40)
        self.polygon(name, colour, *zip(x + across * np.cos(turn), y + up * np.sin(turn), strict=True))

    def below(self, name: str, colour: str, level: float, swing: float, phase: float) -> None:
        """Fills everything under a gentle wave."""
        x = np.linspace(0, 1, 32)
        outline = [*zip(x, level + swing * np.sin(5 * x + phase), strict=True), (1, 2), (0, 2)]
        self._fill(name, colour, np.array(outline) * (self.width, self.height))

    def _fill(self, name: str | None, colour: str, points: np.ndarray) -> None:
        for image, value in ((self.image, colour), (self.labels, _label(name))):
            ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=value)


def _label(name: str | None) -> int:
    return CLASSES.index(name) + 1 if name else 0


def _shade(colour: str, factor: float) -> str:
    return "#" + bytes(int(value * factor) for value in ImageColor.getrgb(colour)).hex()


def _cloud(canvas: _Canvas) -> None:
    for x, y, radius in ((-0.35, 0, 0.14), (0, 0.08, 0.22), (0.35, 0, 0.14)):
        canvas.oval("sky", _LIGHT, x, y, 1.7 * radius, radius)


def _balloon(canvas: _Canvas, paint: str) -> None:
    canvas.polygon("balloon", _shade(paint, 0.8), (-0.3, 0.45), (0.3, 0.45), (0.07, 0.12), (-0.07, 0.12))
    for colour, across in ((paint, 0.37), (_LIGHT, 0.22), (paint, 0.1)):
        canvas.oval("balloon", colour, 0, 0.65, across, 0.37)
    canvas.box("balloon", _WOOD, -0.08, 0, 0.08, 0.12)


def _house(canvas: _Canvas, paint: str) -> None:
    canvas.box("house", paint, -0.38, 0, 0.38, 0.58)
    canvas.polygon("house", _shade(paint, 0.8), (-0.47, 0.56), (0.47, 0.56), (0, 0.95))
    canvas.box("house", _WOOD, -0.25, 0, -0.06, 0.36)
    canvas.box("house", _LIGHT, 0.07, 0.22, 0.27, 0.42)


def _tree(canvas: _Canvas, paint: str) -> None:
    canvas.box("tree", _WOOD, -0.07, 0, 0.07, 0.4)
    for x, y, radius, shade in ((-0.19, 0.53, 0.25, 0.8), (0.19, 0.53, 0.25, 0.8), (0, 0.76, 0.28, 1)):
        canvas.oval("tree", _shade(paint, shade), x, y, radius, radius)


def _car(canvas: _Canvas, paint: str) -> None:
    body = (-0.5, 0.08), (0.5, 0.08), (0.5, 0.26), (0.3, 0.32), (0.15, 0.52), (-0.35, 0.52), (-0.5, 0.3)
    canvas.polygon("car", paint, *body)
    canvas.polygon("car", _LIGHT, (-0.38, 0.32), (0.21, 0.32), (0.11, 0.46), (-0.3, 0.46))
    for x in (-0.28, 0.28):
        canvas.oval("car", _DARK, x, 0.09, 0.11, 0.11)


def _post(canvas: _Canvas) -> None:
    """A roadside marker, left unlabelled as parts of ADE20K's images are."""
    canvas.box(None, _LIGHT, -0.12, 0, 0.12, 0.8)
    canvas.box(None, _PAINTS[0], -0.12, 0.5, 0.12, 0.65)
