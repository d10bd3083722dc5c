"""Works out which value in the masks stands for which class."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from densevit.data.discovery.class_lists import UNLABELLED, ClassList, is_background
from densevit.data.discovery.roles import spread
from densevit.data.findings import listing
from densevit.data.masks import COLOUR, LOSSY_SUFFIXES, MAX_VALUES, read_codes, value_of
from densevit.data.segmentation import Mask
from densevit.errors import UserError

_MOST_STRAYS = 1000  # the config lists them


class Encoding(NamedTuple):
    classes: dict[int, str]  # by code, in the order of the labels
    ignored: list[int]
    threshold: int | None = None


class Census:
    """What a set of masks holds, by code."""

    def __init__(self, masks: list[Mask]) -> None:
        self.count = len(masks)
        self.pixels: Counter[int] = Counter()
        self.runs: Counter[int] = Counter()
        self.files: Counter[int] = Counter()
        self.example: dict[int, str] = {}
        self.index_of_colour: dict[int, int] = {}
        for _, path, values in masks:
            for code, (pixels, runs, colour) in values.items():
                self.pixels[code] += pixels
                self.runs[code] += runs
                self.files[code] += 1
                self.example.setdefault(code, path)
                if colour is not None:
                    self.index_of_colour.setdefault(colour, code)
        self.codes = sorted(self.pixels)

    def run_length(self, code: int) -> float:
        return self.pixels[code] / self.runs[code]

    def drop_strays(self, named: list[int]) -> list[int]:
        """Forgets and returns what smoothing left between classes whose values lie far apart."""
        total = self.pixels.total()
        solid = [
            c
            for c in self.codes
            if c in named or (self.run_length(c) >= 2.5 and self.pixels[c] > total / 500)
        ]
        strays = [code for code in self.codes if code not in solid]
        are_apart = all(b - a >= 16 or b >= COLOUR for a, b in pairwise(solid))
        if (
            not are_apart
            or len(solid) < 2
            or not (1 if named else 4) <= len(strays) <= _MOST_STRAYS
            or sum(map(self.pixels.__getitem__, strays)) > total / 50
            or any(self.run_length(code) > 4 and self.pixels[code] > 200 for code in strays)
        ):
            return []
        self.codes, self.pixels = solid, Counter({code: self.pixels[code] for code in solid})
        return strays

    def __str__(self) -> str:
        return listing([str(value_of(code)) for code in self.codes], 15)


def colours_are_labels(masks: list[Mask]) -> bool:
    """Whether palette files go by colour: each has a palette of its own, or others hold those colours."""
    indices = defaultdict(set)
    plain = set()
    for _, _, values in masks:
        for code, (_, _, colour) in values.items():
            if colour is None:
                plain.add(code)
            else:
                indices[colour].add(code)
    used = set().union(*indices.values())
    if len(plain & set(indices)) != len(plain & used):
        return len(plain & set(indices)) > len(plain & used)
    colours = Counter(index for own in indices.values() for index in own)
    return any(len(own) > 1 for own in indices.values()) and max(colours.values()) > 1


def two_classes(listed: ClassList | None, threshold: int, ignored: list[int]) -> Encoding:
    names = listed.names if listed else ["foreground"]
    if listed and listed.codes:
        names = [name for _, name in sorted(zip(listed.codes, names, strict=True))]
    if len(names) > 2:
        raise UserError(
            f"Masks of objects make two classes, and {listed and listed.path} names {len(names)}."
        )
    return Encoding(dict(enumerate(["background", *names][-2:])), ignored, threshold)


def _middle(masks: list[Mask], census: Census) -> int | None:
    """Where to cut masks of two greys that were smoothed or compressed. None for any others."""
    if census.codes[-1] > 255:
        return None
    peak = max((code for code in census.codes if code >= census.codes[-1] / 2), key=census.pixels.__getitem__)
    is_lossy = any(path.lower().endswith(LOSSY_SUFFIXES) for _, path, _ in masks)
    if peak < 48 or not (is_lossy or sum(0.1 * peak < code < 0.9 * peak for code in census.codes) > 3):
        return None
    peak = 255 if census.codes[-1] == 255 and census.pixels[255] > census.pixels[peak] / 4 else peak
    solid = bright = 0
    for _, path, _ in spread(masks, 40):
        grey = read_codes(path).astype(np.uint8)
        change = cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((5, 5), np.uint8))
        between = (grey > 0.15 * peak) & (abs(grey - float(peak)) > 0.15 * peak) & (change < 12)
        solid += int((between | ((change == 0) & (grey > 0) & (grey < peak / 2) & (not is_lossy))).sum())
        bright += int((grey > peak / 2).sum())
    return (128 if peak > 240 else (peak + 1) // 2) if solid < bright / 200 else None


def find_encoding(masks: list[Mask], listed: ClassList | None, remarks: list[str]) -> Encoding:
    census = Census(masks)
    if not listed or len(listed.names) <= 2:
        if middle := _middle(masks, census):
            remarks.append(f"The masks have two greys with soft edges, and are cut at {middle}.")
            return two_classes(listed, middle, [])
        if census.codes == [0, 1, 255] and not any({1, 255} <= set(values) for _, _, values in masks):
            remarks.append("Some masks mark the foreground with 1 and some with 255. Both are read so.")
            return two_classes(listed, 1, [])
    if lossy := next((path for _, path, _ in masks if path.lower().endswith(LOSSY_SUFFIXES)), None):
        raise UserError(
            f"{lossy} is a JPEG, which blurs labels, and the masks are not just black and white. Export them "
            "again as PNG."
        )
    if strays := census.drop_strays(listed.codes if listed and listed.codes else []):
        remarks.append(f"{len(strays):,} values come only as a few blended pixels along edges.")
    if listed and listed.doubtful:
        listed.refuse_header()
    if listed and listed.codes:
        classes = dict(
            zip(_indices(listed, census) if listed.colours else listed.codes, listed.names, strict=True)
        )
        classes = classes if listed.colours else dict(sorted(classes.items()))
        if 0 in census.pixels and 0 not in classes:
            if listed.codes == list(range(1, len(classes) + 1)) and len(classes) not in census.pixels:
                raise UserError(
                    f"{listed.path} counts from 1 to {len(classes)}, but the masks hold {census}. Number its "
                    "lines from 0, or add the line `0 background`."
                )
            remarks.append(f"{listed.path.name} does not list the value 0. It is read as the background.")
            classes = {0: "background", **classes}
    else:
        if not listed or len(census.codes) > len(listed.names) + 2:
            _refuse_blends(census)
        classes = _in_order(listed, census, remarks) if listed else _unnamed(census, remarks)
    void = [code for code, name in classes.items() if name.strip("_").lower() in UNLABELLED]
    if most := [code for code in void if census.pixels[code] > census.pixels.total() / 2]:
        remarks.append(
            f"{classes[most[0]]!r} fills most pixels, so it is learnt as the background. If they are really "
            "unlabelled, move its value from class_values to ignored_values."
        )
        void.remove(most[0])
    if len(classes) - len(void) >= 2:
        classes = {code: name for code, name in classes.items() if code not in void}
    customary = {-1, 255, 65535, *void}
    if listed and not listed.codes:
        customary.add(len(listed.names))
    ignored = [code for code in census.codes if code in customary and code not in classes]
    if most := [code for code in ignored if census.pixels[code] > census.pixels.total() / 2]:
        remarks.append(
            f"{most[0]} has no name and fills most pixels, so it is learnt as the background. If they are "
            "really unlabelled, move it from class_values to ignored_values."
        )
        classes[ignored.pop(ignored.index(most[0]))] = f"class {most[0]}"
    return Encoding(classes, ignored + strays)


def _indices(listed: ClassList, census: Census) -> list[int]:
    """The list's colours, or for masks with a palette, their indices in it."""
    assert listed.codes is not None
    if census.index_of_colour:
        spare = iter(range(256, 256 + len(listed.codes)))  # for colours that no mask uses
        return [
            census.index_of_colour[c] if c in census.index_of_colour else next(spare) for c in listed.codes
        ]
    as_indices = set(census.codes) - {255} <= set(range(len(listed.codes)))
    return (
        list(range(len(listed.codes)))
        if as_indices and not set(census.codes) <= set(listed.codes)
        else listed.codes
    )


def _refuse_blends(census: Census) -> None:
    """Smoothed edges would each become a class. Such values come a pixel at a time, between solid ones."""
    lengths = {code: census.run_length(code) for code in census.codes}
    thin = [code for code, length in lengths.items() if length < 2.5]
    if len(census.codes) > MAX_VALUES or (
        len(thin) >= max(4, len(lengths) / 4) and max(lengths.values()) > 5
    ):
        code = min(lengths, key=lengths.__getitem__)
        raise UserError(
            f"The masks hold {len(census.codes):,} values, many only along edges, such as {value_of(code)} "
            f"in {census.example[code]}. They were smoothed or compressed. Export them again "
            "as PNG, resized only with nearest-neighbour."
        )


def _unnamed(census: Census, remarks: list[str]) -> dict[int, str]:
    codes = [code for code in census.codes if code not in (-1, 65535)]
    if census.codes in ([0, 1], [0, 255], [0, 65535]):
        return dict(zip(census.codes, ("background", "foreground"), strict=True))
    # Among indices 255 means unlabelled; among spread greys or colours it is white.
    if len(codes) > 2 and codes[-1] == 255 and any(code + 1 in codes for code in codes[:-1]):
        codes.pop()
    if len(codes) < 2:
        raise UserError(f"The masks hold only the values {census}, and a model needs two classes or more.")
    remarks.append(
        "The folder has no classes.txt, so the classes are named after their values. Rename them freely."
    )
    return {code: f"class {value_of(code)}" for code in codes}


def _looks_unlabelled(census: Census, code: int) -> bool:
    """Whether a value comes as small scraps between many classes, in nearly every mask."""
    return (
        len(census.codes) > 5
        and census.files[code] >= 0.9 * census.count
        and census.pixels[code] < census.pixels.total() / 10
        and census.run_length(code) < census.run_length(0) / 2
    )


def _in_order(listed: ClassList, census: Census, remarks: list[str]) -> dict[int, str]:
    """Matches a plain list of names to the values."""
    names, count, source = listed.names, len(listed.names), listed.path.name
    if census.codes[-1] >= COLOUR:
        raise UserError(
            f"The masks are in colour ({census}), and {listed.path} does not say which class has which. "
            "Write its lines as name:r,g,b, such as road:128,64,128."
        )
    if count == 1 and len(census.codes) == 2 and census.codes[0] == 0:
        return {0: "background", census.codes[1]: names[0]}
    values = set(census.codes) - {-1, 65535} - ({255} if count < 255 else set())
    if len(census.codes) == count and (census.codes == [0, 255] or not values <= set(range(count + 1))):
        return dict(zip(census.codes, names, strict=True))
    has_background = is_background(names[0])
    if values <= set(range(count)) and (0 in values or has_background):
        return dict(enumerate(names))
    if values <= set(range(1, count + 1)) and count in values and not has_background:
        return dict(enumerate(names, 1))
    if values <= set(range(count + 1)) and {0, count} <= values:
        # One value too many: either 0 is a background without a name, or the last marks unlabelled pixels.
        unlabelled = has_background or _looks_unlabelled(census, count)
        if not unlabelled and census.pixels[0] > census.pixels.total() / 2:
            remarks.append(
                f"The masks have one value more than {source} has names. 0 fills most pixels and is read as "
                "the background."
            )
            return dict(enumerate(["background", *names]))
        if has_background or (unlabelled and census.pixels[0] < census.pixels.total() / 2):
            remarks.append(
                f"The masks have one value more than {source} has names. {count} is read as unlabelled, and "
                f"0 as {names[0]!r}."
            )
            return dict(enumerate(names))
    raise UserError(
        f"The masks hold the values {census} (the last in {census.example[census.codes[-1]]}), and it is "
        f"unclear which of the {count} names in {listed.path} has which. Begin each line with its value, "
        "such as `1 road`, and name a value to be ignored `unlabelled`."
    )
