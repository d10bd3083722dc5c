"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), in their binary form or their Python form."""

import codecs
import os
import pickle
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from densevit.data.checked import CheckedDataset, Survey
from densevit.data.holdout import is_in_part
from densevit.errors import UserError, unknown_name
from densevit.registry import DATASETS

PIXELS = 3 * 32 * 32
FOLDERS = ("cifar-100-binary", "cifar-100-python", "cifar-10-batches-bin", "cifar-10-batches-py")
# Each form by the file of its class names: the files of training, and that of testing.
_FORMS = {
    "fine_label_names.txt": ("train.bin", "test.bin"),
    "meta": ("train", "test"),
    "batches.meta.txt": ("data_batch_{}.bin", "test_batch.bin"),
    "batches.meta": ("data_batch_{}", "test_batch"),
}


def find_cifar(root: str | Path) -> Path | None:
    """The file of class names, in `root` or in the folder that an archive unpacks to there."""
    candidates = (Path(root, folder, name) for folder in ("", *FOLDERS) for name in _FORMS)
    return next((path for path in candidates if path.is_file()), None)


@DATASETS.register_module()
class CIFAR(CheckedDataset):
    """`split` is "train" or "test". Of a `data_root` that holds both sets, this reads CIFAR-100."""

    unit = "images"
    is_benchmark = True

    def __init__(self, data_root: str = "", split: str = "train", **options: Any) -> None:
        if split not in ("train", "test"):
            raise unknown_name("CIFAR split", split, ("train", "test"))
        self.names_file = find_cifar(data_root)
        names = _read_names(self.names_file) if self.names_file else [str(n) for n in range(100)]
        metainfo = {**(options.pop("metainfo", None) or {}), "classes": names}
        super().__init__(metainfo, split=split, data_root=str(data_root), **options)

    def survey(self) -> Survey:
        if self.names_file is None:
            raise UserError(
                f"There is no CIFAR in {self.data_root}. Unpack an archive from "
                "https://www.cs.toronto.edu/~kriz/cifar.html, and give the folder with --data-root: "
                f"it is, or holds, one of {', '.join(FOLDERS)}."
            )
        pattern = _FORMS[self.names_file.name][self.split == "test"]
        names = dict.fromkeys(pattern.format(number) for number in range(1, 6))
        batches = [_read_batch(self.names_file.with_name(name), len(self.classes)) for name in names]
        self.pixels = np.concatenate([pixels for pixels, _ in batches])
        labels = [label for _, part in batches for label in part]
        rows = [row for row in range(len(labels)) if is_in_part(str(row), self.holdout)]
        samples = [dict(img_path=f"{self.split}/{row}", row=row, gt_label=labels[row]) for row in rows]
        counts = Counter(labels[row] for row in rows)
        files = {os.path.abspath(self.names_file.with_name(name)) for name in (*names, self.names_file.name)}
        return Survey(samples, counts, counts, files=files)

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        return dict(info, img=np.ascontiguousarray(self.pixels[info["row"], ::-1].transpose(1, 2, 0)))


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): np.empty(0).__reduce_ex__(5)[0],
            ("_codecs", "encode"): codecs.encode,
        }
        if (key := (module.replace("._core", ".core"), name)) not in allowed:
            raise pickle.UnpicklingError(f"loading it would run {module}.{name}")
        return allowed[key]


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _ArraysOnly(file, encoding="latin1").load()
    return {_text(key): value for key, value in content.items()}


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _read_names(path: Path) -> list[str]:
    try:
        if path.suffix == ".txt":
            return path.read_text(encoding="utf-8-sig").split()
        meta = _unpickle(path)
        return [_text(name) for name in meta.get("fine_label_names") or meta["label_names"]]
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise _damaged(path, error) from error


def _read_batch(path: Path, classes: int) -> tuple[np.ndarray, list[int]]:
    """N x 3 x 32 x 32 RGB bytes, and their labels."""
    try:
        if path.suffix == ".bin":
            start = 2 if path.name in _FORMS["fine_label_names.txt"] else 1  # the coarse label comes first
            records = np.fromfile(path, np.uint8).reshape(-1, start + PIXELS)
            pixels, labels = records[:, start:], records[:, start - 1].tolist()
        else:
            batch = _unpickle(path)
            pixels, labels = batch["data"], list(batch.get("fine_labels") or batch["labels"])
        if not labels or not 0 <= min(labels) <= max(labels) < classes or pixels.dtype != np.uint8:
            raise ValueError(f"it should hold bytes, with labels from 0 to {classes - 1}")
        return pixels.reshape(len(labels), 3, 32, 32), labels
    except Exception as error:  # as above
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is not a whole CIFAR file ({error}). Unpack the archive again.")
