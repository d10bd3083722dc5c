"""CVAT's own XML file, for images or for video."""

from collections import defaultdict
from math import prod, radians
from xml.etree.ElementTree import Element, fromstring

import numpy as np

from densevit.data.decoding import check_pixels
from densevit.data.formats.common import (
    Labelled,
    Object,
    Size,
    box,
    ellipse,
    joined,
    outlined,
    painted,
    rectangle,
)
from densevit.data.sources.source import Source
from densevit.data.text import read_text


def read_cvat(path: str, source: Source) -> dict[str, Labelled]:
    root = fromstring(read_text(path).lstrip())
    if root.tag != "annotations":
        raise ValueError(f"it begins with <{root.tag}>, not <annotations>")
    shapes: dict[str, list[Element]] = defaultdict(list)
    sizes: dict[str, Size] = {}
    for image in root.findall("image"):
        name = _path(image, image.attrib["name"])
        if name in sizes:
            raise ValueError(f"it has two images called {name}")
        sizes[name] = int(image.attrib["width"]), int(image.attrib["height"])
        shapes[name] = [shape for shape in image if shape.tag != "tag"]
    for track in root.findall("track"):  # an export has a shape for every frame, not only the key frames
        for shape in (shape for shape in track.findall("*[@frame]") if shape.get("outside") != "1"):
            name = _path(track, f"frame_{int(shape.attrib['frame']):06}")
            shape.attrib.update(label=track.attrib["label"], group_id=track.get("group_id", "0"))
            shapes[name].append(shape)
            if name not in sizes:
                width, height = (root.findtext(f"meta//original_size/{s}", "") for s in ("width", "height"))
                sizes[name] = int(width), int(height)
    for name, size in sizes.items():
        check_pixels(f"{name} in {path}", *size)
    return {name: Labelled(_objects(own, sizes[name]), sizes[name]) for name, own in shapes.items()}


def _path(element: Element, name: str) -> str:
    """A project's export has a folder for each subset."""
    return f"{subset}/{name}" if (subset := element.get("subset")) else name


def _objects(shapes: list[Element], size: Size) -> list[Object]:
    """The topmost comes last. Masks of one label and group are the parts of one object."""
    groups = defaultdict(list)
    for index, shape in enumerate(shapes):
        found, group = _object(shape, size), int(shape.get("group_id", 0))
        key = (found["name"], group) if group and any(found.get("segmentation", ())) else index
        groups[key].append((int(shape.get("z_order", 0)), found))
    layered = [(parts[0][0], joined([found for _, found in parts], size)) for parts in groups.values()]
    return [found for _, found in sorted(layered, key=lambda each: (each[0], -prod(each[1]["bbox"][2:])))]


def _object(shape: Element, size: Size) -> Object:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    name, angle = shape.attrib["label"].strip(), radians(float(shape.get("rotation", 0)))
    if shape.tag == "box":
        left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
        corners = rectangle(((left + right) / 2, (top + bottom) / 2), right - left, bottom - top, angle)
        return outlined(name, [corners]) if angle else box(name, left, top, right, bottom)
    if shape.tag == "polygon":
        return outlined(name, [[point.split(",") for point in shape.attrib["points"].split(";")]])
    if shape.tag == "ellipse":
        across, down = numbers("rx", "ry")
        return outlined(name, [ellipse(numbers("cx", "cy"), across, down, angle)])
    if shape.tag == "mask":  # its runs go along the rows of its box, and begin with background
        left, top, width = map(int, numbers("left", "top", "width"))
        runs = np.array(shape.attrib["rle"].split(","), int)
        if min(left, top, width - 1) < 0 or runs.sum() > (size[0] + 1) * (size[1] + 1):
            raise ValueError(f"a mask of {name!r} does not fit its image")
        patch = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(-1, width)
        inside = np.zeros(size[::-1], bool)
        window = inside[top : top + len(patch), left : left + width]
        window[:] = patch[: len(window), : window.shape[1]]
        return painted(name, inside)
    return outlined(name, [[]])  # points and lines have no area, and are left out as empty
