import gc
import os
import time
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from loopback import serving

import densevit  # noqa: F401  (supplies mmcv's operations before a test imports mmdet or mmseg)
from densevit.runtimes.libraries import NO_TELEMETRY

os.environ.update(NO_TELEMETRY)  # for the tests and snippets that import a runtime themselves

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The folder of sample data and reference values."""
    folder = Path(os.environ.get("DENSEVIT_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip(f"no sample data at {folder}; set DENSEVIT_SHARED")
    return folder


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """Keeps what the data checks remember out of the developer's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DENSEVIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback server that also stands for the hosts of published weights, and an empty cache."""
    with serving() as server:
        monkeypatch.setenv("DENSEVIT_MIRROR", server.url)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 1000)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between tries
        yield server


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The same server as Hugging Face, whose files are at /OWNER/NAME/resolve/REVISION/FILE."""
    template = f"{server.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", tmp_path / "hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return server


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' imports make a million objects that never become garbage, so none is searched for."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="module", autouse=True)
def short_garbage_collections():
    """Likewise for later imports. The hosts run a full collection for every data set that they build."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
