"""Images with one label each, in ImageNet's layout."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from densevit.data.cache import once
from densevit.data.checked import CheckedDataset, Survey
from densevit.data.findings import Findings
from densevit.data.holdout import is_in_part
from densevit.data.images import is_clutter, list_images
from densevit.data.pairing import normal
from densevit.data.sources.samples import Pairing, Sample
from densevit.data.sources.source import Source
from densevit.data.text import read_lines
from densevit.errors import UserError, unknown_name
from densevit.registry import DATASETS

LAYOUT = """Classification data is expected as
    {train,val}/CLASS/*.jpg
or with lines of "PATH LABEL" in meta/{train,val}.txt. Give its folder with --data-root.
For class folders with no split, write a config with `densevit init CONFIG --data-root DIR --out FILE`."""
_WORDNET_ID = re.compile(r"n\d{8}")


@DATASETS.register_module()
class ClassFolder(CheckedDataset):
    """The images that `meta/<split>.txt` lists with their labels, or else those in `<split>/<class>/`.

    The data's classes are the lines of `meta/classes.txt`, or else the folders of `train/` (without one, of
    this split), or else ImageNet's. `metainfo["classes"]` may give them another order: they go by name.
    With a `source`, `split` is a role, and the source's `splits` give the names of its folders or lists.
    """

    unit = "images"

    def __init__(
        self,
        data_root: str = "",
        split: str = "train",
        metainfo: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        root = Path(data_root)
        splits = Source.of(options["source"]).splits if options.get("source") else {}
        own = splits.get("train", [split])[0]
        self.folder, self.list_file = root / own, root / "meta" / f"{own}.txt"
        self.known = _classes_in(root, self.folder)
        if list(self.known) == list(self.known.values()) and _is_imagenet(self.known):
            self.known = dict(zip(self.known, self.benchmark()["classes"], strict=True))
        names = list(self.known.values()) or self.benchmark()["classes"]
        options.update(data_root=str(data_root), split=split, data_prefix=dict(img_path=split))
        super().__init__({"classes": names, **(metainfo or {})}, **options)

    @staticmethod
    def benchmark() -> dict[str, Any]:
        from torchvision.models import ResNet50_Weights

        return dict(classes=list(ResNet50_Weights.IMAGENET1K_V1.meta["categories"]))

    @property
    def is_benchmark(self) -> bool:
        return len(self.classes) == 1000 and [*self.classes] == self.benchmark()["classes"]

    def survey(self) -> Survey:
        survey = Survey()
        if self.source:
            folder = self.root
            pairs = [(os.path.join(folder, each.image), int(each.label)) for each in self.samples(survey)]
        else:
            folder, start = str(self.folder), len(os.path.join(self.folder, ""))
            pairs = [
                pair
                for pair in self._found(survey.findings)
                if is_in_part(pair[0][start:], self.holdout) and not self.is_left_out(pair[0])
            ]
            survey.files.update(os.path.abspath(path) for path, _ in pairs)
        survey.files.update(map(str, Path(self.root).glob("meta/*.txt")))
        inspected = self.inspect_images(folder, [path for path, _ in pairs], survey.findings)
        for (path, label), result in zip(pairs, inspected, strict=True):
            if isinstance(result, UserError):
                self.report_missing(survey.findings, "Images that cannot be used", result)
            else:
                survey.samples.append(dict(img_path=path, gt_label=label))
                survey.count(path, {label: 1})
        if not survey.samples and not survey.findings.faults:
            survey.findings.fault(f"There are no labelled images in {self.folder}. {LAYOUT}")
        return survey

    def pair(self) -> Pairing:
        assert self.source
        splits, start = self.source.splits, os.path.join(self.root, "")

        def find() -> Pairing:
            pairing = Pairing()
            for role, name in ((role, name) for role, names in splits.items() for name in names):
                part = ClassFolder(self.root, name, dict(classes=self.classes), lazy_init=True)
                part.known = self.known
                if role == self.split or part.folder.is_dir() or part.list_file.is_file():
                    found = part._found(pairing.findings)
                    pairing.samples += [
                        Sample(path.removeprefix(start), str(n), None, role) for path, n in found
                    ]
            return pairing

        return once(repr(("folders", self.root, splits, self.classes)), find)

    def _found(self, findings: Findings) -> Iterator[tuple[str, int]]:
        return self._listed(findings) if self.list_file.is_file() else self._in_folders(findings)

    def _in_folders(self, findings: Findings) -> Iterator[tuple[str, int]]:
        if not self.folder.is_dir():
            raise UserError(f"{self.folder} does not exist. {LAYOUT}")
        labels, depth = self._labels(), len(self.folder.parts)
        for path in list_images(self.folder):
            folder = normal(path.parts[depth])
            name = self.known.get(folder, folder)
            if len(path.parts) == depth + 1:
                findings.fault(f"Images lie in no class's folder, and there is no {self.list_file}.", path)
            elif name in labels:
                yield str(path), labels[name]
            else:
                raise UserError(f"{self.folder / folder}: {unknown_name('class', name, self.classes[:1000])}")

    def _listed(self, findings: Findings) -> Iterator[tuple[str, int]]:
        labels = self._labels()
        names = list(self.known.values()) or list(labels)
        for number, line in enumerate(read_lines(self.list_file), 1):
            entry = parse_line(line)
            if entry and entry[1] < len(names) and names[entry[1]] in labels:
                yield self._locate(entry[0]), labels[names[entry[1]]]
            elif line:
                problem = (
                    f"Labels lie outside the {len(labels)} classes, which count from 0. Name every class in "
                    "meta/classes.txt, one a line."
                    if entry
                    else 'Lines are not "PATH LABEL", with a whole number as the label.'
                )
                findings.fault(problem, f"{self.list_file}, line {number}: {line[:200]!r}")

    def _locate(self, name: str) -> str:
        """A list's paths start in the split's folder, or in the one above."""
        path, above = os.path.join(self.folder, name), os.path.join(self.data_root, name)
        return above if not os.path.exists(path) and os.path.exists(above) else path

    def _labels(self) -> dict[str, int]:
        return {normal(name): label for label, name in enumerate(self.classes)}


def parse_line(line: str) -> tuple[str, int] | None:
    """The path and the label. The path may hold spaces."""
    path = line.rstrip("0123456789")
    label, name = line[len(path) :], path.rstrip(" \t,;")
    if not name or name == path or not 0 < len(label) < 10:
        return None
    return name.strip('"').replace("\\", "/"), int(label)


def _classes_in(root: Path, own: Path) -> dict[str, str]:
    """The name of each class by its folder, in the order of the labels. Empty if the data does not say."""
    if (file := root / "meta" / "classes.txt").is_file():
        lines = [normal(line) for line in read_lines(file) if line]
        if not lines:
            raise UserError(f"{file} is empty. Name one class a line, or remove it.")
        if len(set(lines)) < len(lines):
            raise UserError(f"{file} lists {Counter(lines).most_common(1)[0][0]!r} more than once.")
        if not all(_WORDNET_ID.fullmatch(line.split()[0]) for line in lines):
            return {line: line for line in lines}
        folders = [line.split()[0] for line in lines]
        if _is_imagenet(folders) and folders == sorted(folders):
            return {folder: folder for folder in folders}
        return dict(zip(folders, lines, strict=True))
    # Beside other classes, a folder named train is one of them.
    folder = root / "train" if (root / "train").is_dir() and own != root else own
    if (file := root / "meta" / f"{folder.name}.txt").is_file():
        pairs = sorted(
            {(entry[1], entry[0].rpartition("/")[0]) for entry in map(parse_line, read_lines(file)) if entry}
        )
        names = [parent.rpartition("/")[2] for _, parent in pairs]
        one_to_one = [label for label, _ in pairs] == list(range(len(set(names) - {""})))
        return {normal(name): normal(name) for name in names} if one_to_one else {}
    entries = os.scandir(folder) if folder.is_dir() else ()
    names = sorted(normal(entry.name) for entry in entries if entry.is_dir())
    return {name: name for name in names if not is_clutter(name)}


def _is_imagenet(folders: Mapping[str, str] | list[str]) -> bool:
    names = list(folders)
    return len(names) == 1000 and (names[0], names[-1]) == ("n01440764", "n15075141")
