import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from labelled import coco, write_coco

from densevit.data import coco_file
from densevit.data.cache import inspect_files
from densevit.data.coco_file import read_coco


@pytest.fixture
def counted(tmp_path, monkeypatch):
    """Reads three files through the cache, and records which were really opened."""
    monkeypatch.setenv("DENSEVIT_CACHE", str(tmp_path / "cache"))
    paths, opened = [tmp_path / name for name in "abc"], []
    for path in paths:
        path.write_text(path.name)

    def inspect(path):
        opened.append(os.path.basename(path))
        with open(path) as file:
            return (file.read(),)

    return lambda: "".join(
        text for (text,) in inspect_files("t", str(tmp_path), [*map(str, paths)], inspect)
    ), opened


def test_only_changed_files_are_read_again(tmp_path, counted):
    read, opened = counted
    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(lambda _: read(), range(2))) == ["abc", "abc"]
    before = (tmp_path / "b").stat()
    (tmp_path / "b").write_text("x")
    os.utime(tmp_path / "b", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read() == "axc"
    assert opened == ["a", "b", "c", "b"]


def test_a_damaged_or_unwritable_cache_changes_nothing(tmp_path, counted, monkeypatch):
    read, _ = counted
    read()
    for entry in (tmp_path / "cache/data").iterdir():
        entry.write_bytes(entry.read_bytes()[:20])
    assert read() == "abc"
    monkeypatch.setenv("DENSEVIT_CACHE", str(tmp_path / "a"))
    assert read() == "abc"


def test_a_coco_file_is_parsed_once_until_it_changes(tmp_path, monkeypatch):
    write_coco(tmp_path, coco())
    first = read_coco(tmp_path / "train.json")
    with monkeypatch.context() as patch:
        patch.delattr(coco_file, "_parse")
        assert read_coco(tmp_path / "train.json") == first
    write_coco(tmp_path, coco([(1, "cow"), (2, "dog")]))
    assert list(read_coco(tmp_path / "train.json").categories) == ["cow", "dog"]
