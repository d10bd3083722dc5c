import hashlib
import shutil
from dataclasses import replace
from types import SimpleNamespace
from zipfile import ZipFile

import pytest

from densevit.cli import main
from densevit.data import download as module
from densevit.data.download import Archive, Download, download
from densevit.errors import UserError

FILES = {"val/a.jpg": "a", "val/b.jpg": "b", "notes/wanted.json": "{}", "notes/other.json": "[]"}
WANTED = {name: text for name, text in FILES.items() if "other" not in name}


@pytest.fixture
def served(tmp_path):
    path = tmp_path / "server" / "set.zip"
    path.parent.mkdir()
    with ZipFile(path, "w") as file:
        for name, text in FILES.items():
            file.writestr(name, text)
    return path


@pytest.fixture
def archive(served, server):
    content = server.files["/set.zip"] = served.read_bytes()
    return Archive(f"{server.url}/set.zip", hashlib.sha1(content).hexdigest(), ("val", "notes/wanted.json"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my data"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text("latin-1") for path in files}


def test_the_command_unpacks_once(archive, server, out, monkeypatch):
    monkeypatch.setattr(module, "DOWNLOADS", {"coco": Download("unused", "terms", (archive,))})
    main(["download", "COCO", "--out", str(out)])
    server.files.clear()
    main(["download", "coco", "--out", str(out)])
    assert contents(out) == WANTED


def test_an_interruption_leaves_no_part_and_needs_no_second_download(archive, server, out, monkeypatch):
    def interrupted(names, description):
        yield names[0]
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "Progress", interrupted)
        download([archive], out)
    assert list(contents(out)) == ["set.zip"]
    server.files.clear()
    download([archive], out)
    assert contents(out).items() >= WANTED.items()


def test_leftovers_of_a_killed_run_are_not_used(archive, out):
    (out / ".set.zip.unfinished" / "val").mkdir(parents=True)
    (out / ".set.zip.unfinished" / "val" / "half.jpg").touch()
    (out / "val").mkdir()
    download([archive], out)
    assert contents(out) == WANTED


def test_the_users_files_are_kept(archive, out):
    (out / "notes").mkdir(parents=True)
    (out / "notes" / "wanted.json").write_text("edited")
    download([archive], out)
    assert contents(out) == WANTED | {"notes/wanted.json": "edited"}


def test_a_cut_off_or_absent_file_is_an_error(archive, server, out):
    server.files["/set.zip"] = server.files["/set.zip"][:100]
    with pytest.raises(UserError, match="cut off"):
        download([archive], out)
    with pytest.raises(UserError, match=r"Could not download .*404"):
        download([replace(archive, url=archive.url + "x")], out)
    assert list(out.iterdir()) == []


def test_a_cut_transfer_is_continued_by_the_next_run(server, served, out):
    content = server.files["/set.zip"] = bytes(5000) + served.read_bytes()
    archive = Archive(f"{server.url}/set.zip", hashlib.sha1(content).hexdigest(), ("val",))
    server.cut_at = 3000
    with pytest.raises(UserError, match="Could not download"):
        download([archive], out)
    server.cut_at = None
    download([archive], out)
    assert server.requests[-1] == ("/set.zip", 3000)
    assert contents(out) == {"val/a.jpg": "a", "val/b.jpg": "b"}


def test_space_is_checked_before_unpacking(archive, served, out, monkeypatch):
    out.mkdir()
    shutil.copy(served, out)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=3))
    with pytest.raises(UserError, match="Make room"):
        download([archive], out)
    assert list(contents(out)) == ["set.zip"]
