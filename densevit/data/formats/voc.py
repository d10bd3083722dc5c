"""Pascal VOC's XML files, with the polygons and turned boxes that some tools add."""

from xml.etree import ElementTree

from densevit.data.coco_objects import as_flag
from densevit.data.formats.common import Labelled, Object, Size, box, outlined, rectangle
from densevit.data.sources.source import Source
from densevit.data.text import read_text


def read_voc(path: str, size: Size, source: Source) -> Labelled:
    root = ElementTree.fromstring(read_text(path).lstrip())
    if root.tag.lower() != "annotation":
        raise ValueError(f"it begins with <{root.tag}>, not <annotation>")
    width, height = (
        int(float(root.findtext(f"size/{side}", "").strip() or 0)) for side in ("width", "height")
    )
    # VOC's protocol neither rewards nor punishes finding a difficult object, as COCO's with a crowd.
    objects = [
        dict(_object(each), ignore=as_flag(each.findtext("difficult", "").replace("Unspecified", "")))
        for each in root.findall("object")
    ]
    return Labelled(objects, (width, height) if width and height else size)


def _object(element: ElementTree.Element) -> Object:
    def numbers(parent: str, *tags: str) -> list[float]:
        if absent := [tag for tag in tags if not element.findtext(f"{parent}/{tag}")]:
            raise ValueError(f"an object has no <{parent}> with <{absent[0]}>")
        return [float(element.findtext(f"{parent}/{tag}", "")) for tag in tags]

    if not (name := element.findtext("name", "").strip()):
        raise ValueError("an object has no <name>")
    if element.find("polygon/x3") is not None:
        points = range(1, len(element.findall("polygon/*")) // 2 + 1)
        return outlined(name, [numbers("polygon", *(f"{axis}{n}" for n in points for axis in "xy"))])
    if element.find("robndbox") is not None:
        x, y, width, height, angle = numbers("robndbox", "cx", "cy", "w", "h", "angle")
        return outlined(name, [rectangle((x, y), width, height, angle)])
    return box(name, *numbers("bndbox", "xmin", "ymin", "xmax", "ymax"))
