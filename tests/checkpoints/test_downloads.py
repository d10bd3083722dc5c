import hashlib
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from loopback import serving
from mmengine.runner.checkpoint import get_mmcls_models

import densevit
from densevit.checkpoints.reading import read_checkpoint, read_located
from densevit.checkpoints.statements import repository_file
from densevit.errors import UserError
from densevit.transfer import Gone

PAGE = b"\n<!DOCTYPE html><html><title>File deleted</title></html>"
MAIN = "/owner/name/resolve/main"
STATE = {"weight": torch.arange(3000.0)}
FILE = safetensors.torch.save(STATE)


def pickled(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture
def url(server):
    server.files["/model.pth"] = FILE
    return f"{server.url}/model.pth"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "torch" / "hub" / "densevit"


def kept(folder):
    return [path.read_bytes() for path in folder.glob("*") if path.suffix != ".lock"]


def assert_reads(url, state=STATE):
    torch.testing.assert_close(read_checkpoint(url), state, rtol=0, atol=0)


def fault_of(source):
    with pytest.raises(UserError, match=r"--pretrained PATH.*--pretrained none") as caught:
        read_checkpoint(source)
    return caught.value


@pytest.mark.parametrize(
    "answer", [403, 404, 410, PAGE, b"\xef\xbb\xbf<html>" + PAGE * 99], ids=lambda a: str(a)[:9]
)
def test_a_file_that_is_gone_is_named_and_not_kept(server, url, folder, answer):
    server.files["/model.pth"] = answer
    assert isinstance(fault_of(url), Gone)
    assert kept(folder) == []
    server.files["/model.pth"] = FILE
    assert_reads(url)


@pytest.mark.parametrize("status", [401, 408, 429, 500, 503])
def test_a_passing_fault_does_not_mean_gone(server, url, status):
    server.files["/model.pth"] = status
    assert not isinstance(fault_of(url), Gone)


def test_no_network_does_not_mean_gone(server):
    with serving() as stopped:
        pass
    assert not isinstance(fault_of(f"{stopped.url}/model.pth"), Gone)


def test_a_silent_host_times_out(server, url, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    server.cut_at, server.stalls = 0, True
    assert "timed out" in str(fault := fault_of(url))
    assert not isinstance(fault, Gone)


@pytest.mark.parametrize("content", [FILE[:500], pickled({"hook": os.getcwd}), b"", b"text"], ids=range(4))
def test_what_does_not_load_is_not_kept(server, url, folder, content):
    server.files["/model.pth"] = content
    with pytest.raises(UserError, match=url) as caught:
        read_checkpoint(url)
    assert not isinstance(caught.value, Gone)
    assert kept(folder) == []


def test_a_transfer_that_keeps_breaking_is_continued(server, url):
    server.most_sent = 5000
    assert_reads(url)
    assert [start for _, start in server.requests][-2:] == [5000, 10000]


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(cut=st.integers(0, len(FILE) - 1), ranges=st.booleans(), changed=st.booleans())
def test_the_next_run_continues_only_the_same_file(server, url, folder, cut, ranges, changed):
    shutil.rmtree(folder, ignore_errors=True)
    server.files["/model.pth"], server.cut_at, server.ranges = FILE, cut, True
    assert not isinstance(fault_of(url), Gone)
    state = {"weight": -STATE["weight"]} if changed else STATE
    server.files["/model.pth"], server.cut_at, server.ranges = safetensors.torch.save(state), None, ranges
    assert_reads(url, state)
    assert server.requests[-1][1] == (cut // 1000 * 1000 if ranges and not changed else 0)
    assert kept(folder) == [server.files["/model.pth"]]


def test_a_full_disk_is_found_before_the_transfer(server, url, folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=len(FILE) - 1))
    with pytest.raises(UserError, match="Make room"):
        read_checkpoint(url)
    assert not any(kept(folder))


def cached_earlier(url, folder, content):
    """The first release kept whatever it was sent, under this name."""
    folder.mkdir(parents=True)
    (folder / f"{hashlib.sha256(url.encode()).hexdigest()[:12]}-model.pth").write_bytes(content)


@pytest.mark.parametrize("content", [PAGE, FILE[:500], pickled(STATE)[:500], b""], ids=range(4))
def test_a_bad_file_in_the_cache_is_replaced(url, folder, content):
    cached_earlier(url, folder, content)
    assert read_located(url)[0].read_bytes() == FILE
    assert kept(folder) == [FILE]


def test_a_good_file_in_the_cache_needs_no_host(server, url, folder):
    cached_earlier(url, folder, pickled(STATE))
    assert_reads(url)
    assert server.requests == []


def test_a_bad_file_in_the_hubs_cache_is_replaced(hub):
    hub.files[f"{MAIN}/model.safetensors"] = FILE
    read_located("hf:owner/name")[0].write_bytes(FILE[:500])
    assert_reads("hf:owner/name")


@pytest.mark.parametrize(("status", "gone"), [(None, True), (404, True), (403, True), (503, False)])
def test_a_repository_may_be_gone_too(hub, status, gone):
    hub.files |= {f"{MAIN}/model.safetensors": status} if status else {}
    assert isinstance(fault_of("hf:owner/name"), Gone) == gone


def sharded(name):
    state = STATE | {"bias": torch.ones(2)}
    index = dict(weight_map={key: f"{key}-{name}" for key in state})
    save = pickled if name.endswith(".bin") else safetensors.torch.save
    files = {f"{key}-{name}": save({key: value}) for key, value in state.items()}
    return state, files | {f"{name}.index.json": json.dumps(index).encode()}


@pytest.mark.parametrize(
    ("state", "files"),
    [
        (STATE, {"model.safetensors": FILE}),
        (STATE, {"pytorch_model.bin": pickled(STATE)}),
        sharded("model.safetensors"),
        sharded("pytorch_model.bin"),
    ],
)
def test_a_repository_is_read_from_the_hub_its_cache_and_a_folder(hub, monkeypatch, state, files):
    hub.files |= {f"{MAIN}/{name}": content for name, content in files.items()}
    folder = read_located("hf:owner/name")[0].parent
    hub.files = dict.fromkeys(hub.files, 503) | {f"{MAIN}/model.safetensors": 503}
    assert_reads("hf:owner/name", state)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_reads("hf:owner/name", state)
    assert_reads(folder, state)


def test_a_revision_has_its_own_weights_and_statements(hub):
    for revision, sign in (("main", 1), ("v1.0", -1)):
        folder = f"/owner/name/resolve/{revision}"
        hub.files[f"{folder}/model.safetensors"] = safetensors.torch.save({"weight": sign * STATE["weight"]})
        hub.files[f"{folder}/config.json"] = json.dumps(dict(sign=sign)).encode()
    assert_reads("hf:owner/name")
    assert_reads("hf:owner/name@v1.0", {"weight": -STATE["weight"]})
    assert repository_file("hf:owner/name@v1.0", "config.json") == dict(sign=-1)


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ('{"weight_map": {"weight": "part.bin"}}', "the shard part.bin"),
        ('{"weight_map": {"weight": "other/part.bin"}}', "does not list shards beside it"),
        ('{"weight_map": []}', "does not list shards"),
        ("{", "does not list shards"),
    ],
)
def test_a_faulty_index_is_named(tmp_path, index, words):
    (tmp_path / "pytorch_model.bin.index.json").write_text(index)
    with pytest.raises(UserError, match=words):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("torchvision://resnet50", "resnet50-0676ba61.pth"),
        ("torchvision://resnet50.imagenet1k_v2", "resnet50-11ad3fa6.pth"),
        ("torchvision://ResNet50_Weights.DEFAULT", "resnet50-11ad3fa6.pth"),
        ("torchvision://swin_t", "swin_t-704ceda3.pth"),
        ("open-mmlab://resnet50_v1c", "resnet50_v1c-2cccc1ad.pth"),
        ("open-mmlab://resnet50_caffe", "resnet50_caffe-788b5fa3.pth"),
    ],
)
def test_the_hosts_schemes_resolve(server, source, file):
    server.files[f"/{file}"] = FILE
    assert_reads(source)
    with pytest.raises(UserError, match=r"Unknown .*:// model"):
        read_checkpoint(f"{source}x")


def test_mmcls_stands_for_a_classifiers_backbone(server):
    state = {"backbone.weight": STATE["weight"], "head.weight": torch.ones(1)}
    server.files[f"/{get_mmcls_models()['mobilenet_v2'].rpartition('/')[2]}"] = pickled(
        dict(state_dict=state)
    )
    assert_reads("mmcls://mobilenet_v2")


def test_readers_at_the_same_time_share_one_transfer(server, url, folder):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_reads, [url] * 4))
    assert len(server.requests) == 2  # its size, and its content
    assert kept(folder) == [FILE]


def test_a_mirror_stands_for_the_published_address(server, tmp_path, monkeypatch):
    with pytest.raises(Gone, match=f"{server.url}/mpvit_tiny.pth"):
        densevit.create_backbone("mpvit_tiny", pretrained=True)
    state = densevit.create_backbone("mpvit_tiny").state_dict()
    torch.save(state, tmp_path / "mpvit_tiny.pth")
    monkeypatch.setenv("DENSEVIT_MIRROR", f"{tmp_path}/")
    torch.testing.assert_close(densevit.create_backbone("mpvit_tiny", pretrained=True).state_dict(), state)
