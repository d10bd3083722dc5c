"""What every backbone promises, on the tiny models of tests/tiny_backbones.py."""

import copy
import functools
import http.server
import math
import threading

import pytest
import torch
from mmengine.registry import MODELS
from mmengine.runner import load_checkpoint
from safetensors.torch import save_file
from tiny_backbones import FAMILIES, TINY, tiny
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from densevit import create_backbone
from densevit.benchmark.memory import saved_activations
from densevit.checkpoints.filling import load_backbone, load_model, load_start
from densevit.errors import UserError
from densevit.layers.residual import Residual
from densevit.models.backbones import catalogue
from densevit.ops import backend

SIZE = (64, 96)


@pytest.fixture(params=sorted(FAMILIES))
def family(request):
    return request.param


def make(family, size=SIZE, **options):
    """A tiny model with no zero-initialised layer, which would hide the ones before it."""
    model = tiny(family, size, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.1)
    return model


def images(size=SIZE, batch=2):
    return torch.randn(batch, 3, *size, generator=torch.Generator().manual_seed(1))


def step(model, x=None, forward=None):
    """Outputs and gradients, with the same random draws each time."""
    torch.manual_seed(2)
    model.zero_grad()
    outputs = (model if forward is None else forward)(
        images().to(next(model.parameters())) if x is None else x
    )
    sum(output.double().square().mean() for output in outputs).backward()
    return outputs, {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


def relative_error(actual, expected):
    actual, expected = (torch.cat([t.flatten().double() for t in group]) for group in (actual, expected))
    return (actual - expected).norm() / expected.norm()


def test_takes_the_shared_arguments_by_name(family):
    shared = dict(out_indices=(1, 2), frozen_stages=0, norm_eval=True, with_cp=True)
    model = tiny(family, **shared, norm_cfg=None, drop_path_rate=0.1, init_cfg=None)
    assert {name: getattr(model, name) for name in shared} == shared
    with pytest.raises(TypeError, match="drop_path_rat"):
        tiny(family, drop_path_rat=0.1)
    with pytest.raises(UserError, match="arch"):
        FAMILIES[family](arch="gigantic")


def test_builds_by_type_and_by_name(family):
    name, (kind, arch) = next(item for item in catalogue().items() if item[1][0] is FAMILIES[family])
    with torch.device("meta"):
        assert type(MODELS.build(dict(type=f"densevit.{kind.__name__}", arch=arch))) is kind
        assert type(create_backbone(name)) is kind
    assert set(kind.imagenet) <= set(kind.archs)


@pytest.mark.parametrize("size", [SIZE, (67, 93), (19, 130), (5, 3)])
def test_outputs_have_the_declared_channels_and_strides(family, size):
    model = make(family, size).eval()
    outputs = model(images(size, batch=1))
    assert isinstance(outputs, tuple)
    assert tuple(output.shape[1] for output in outputs) == model.out_channels
    for output, stride in zip(outputs, model.out_strides, strict=True):
        assert output.isfinite().all()
        for side, pixels in zip(output.shape[2:], size, strict=True):
            assert max(pixels // stride, 1) <= side <= math.ceil(pixels / stride)


def test_an_image_does_not_depend_on_its_batch_or_memory_layout(family):
    model, x = make(family).double().eval(), images().double()
    alone = model(x[1:].contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(alone, tuple(output[1:] for output in model(x)))


def test_outputs_are_contiguous_beside_a_compiled_mmcv(family, monkeypatch):
    monkeypatch.setattr("densevit.mmcv_ops.is_compiled", lambda: True)
    assert all(output.is_contiguous() for output in tiny(family)(images()))


def test_out_indices_select_outputs(family):
    whole, part = make(family).eval(), make(family, out_indices=(1, 2)).eval()
    part.load_state_dict(whole.state_dict())
    torch.testing.assert_close(part(images()), whole(images())[1:3])


@pytest.mark.parametrize(
    "options", [{}, dict(out_indices=(1, 2, 3)), dict(out_indices=(0, 2)), dict(frozen_stages=2)], ids=str
)
def test_every_trainable_parameter_gets_a_gradient(family, options):
    """DDP fails on one that does not."""
    model = make(family, drop_path_rate=0.1, **options)
    gradients = step(model)[1]
    assert set(gradients) == trainable(model)
    assert all(gradient.isfinite().all() for gradient in gradients.values())


def test_every_trainable_parameter_of_a_classifier_gets_a_gradient(family):
    model = make(family, **FAMILIES[family].classifier_options)
    features, gradients = step(model, forward=model.pooled)
    assert features[0].shape == (2, model.out_channels[-1])
    assert set(gradients) == trainable(model)
    load_state = make(family).load_state_dict(model.state_dict())
    assert not load_state.missing_keys


def test_frozen_stages_do_not_change_in_training(family):
    counts = [len(trainable(tiny(family, frozen_stages=stages))) for stages in range(-1, 5)]
    assert counts == sorted(set(counts), reverse=True)
    assert counts[-1] == 0

    model = make(family, frozen_stages=2, drop_path_rate=0.5).train()
    before = model(images())
    step(model)
    torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.1).step()
    after = model(images())
    torch.testing.assert_close(after[:2], before[:2], rtol=0, atol=0)
    torch.testing.assert_close(after[:2], model.eval()(images())[:2])
    assert not torch.equal(after[3], before[3])


def test_norm_eval_fixes_running_statistics(family):
    model = make(family, norm_eval=True).train()
    before = copy.deepcopy(model.state_dict())
    step(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_drop_path_rises_to_its_rate_and_acts_only_in_training(family):
    model = make(family, drop_path_rate=0.5)
    rates = [module.drop_path for module in model.modules() if isinstance(module, Residual)]
    assert (min(rates), max(rates)) == (0, pytest.approx(0.5))
    x = images(batch=4)
    assert not torch.equal(model(x)[-1], model(x)[-1])
    assert torch.equal(model.eval()(x)[-1], model(x)[-1])


def test_with_cp_changes_nothing_but_memory(family):
    plain = make(family, drop_path_rate=0.3, frozen_stages=0).double()
    lean = make(family, drop_path_rate=0.3, frozen_stages=0, with_cp=True).double()
    lean.load_state_dict(plain.state_dict())
    torch.testing.assert_close(step(lean), step(plain))
    torch.testing.assert_close(lean.state_dict(), plain.state_dict())
    norms = [norm for norm in lean.modules() if isinstance(norm, _BatchNorm) and norm.training]
    assert all(norm.num_batches_tracked == 1 for norm in norms)
    kept = [saved_activations(functools.partial(m, images().double()), m.parameters()) for m in (lean, plain)]
    assert kept[0] < kept[1]


def test_the_definition_agrees_and_has_second_derivatives(family):
    model = make(family).double()
    expected = step(model)
    with backend.using("plain"):
        torch.testing.assert_close(step(model), expected)
        parameters = list(model.parameters())
        loss = sum(output.sin().mean() for output in model(images().double()))
        first = torch.autograd.grad(loss, parameters, create_graph=True)
        sum(gradient.square().sum() for gradient in first).backward()
    assert all(parameter.grad.isfinite().all() for parameter in parameters)


def test_bf16_autocast_follows_fp32(family):
    model = make(family).eval()  # BatchNorm over a tiny map's few values would amplify the rounding
    expected, expected_gradients = step(model)
    outputs, gradients = step(model, forward=torch.autocast("cpu", torch.bfloat16)(model.forward))
    assert 0 < relative_error(outputs, expected) < 0.05
    assert relative_error(gradients.values(), expected_gradients.values()) < 0.2
    assert set(step(model.train(), forward=torch.autocast("cpu", torch.bfloat16)(model.forward))[1]) == set(
        gradients
    )


def test_traces_without_a_graph_break(family):
    torch.compiler.reset()
    model = make(family, (67, 93), drop_path_rate=0.2).double()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    x = images((67, 93)).double()
    torch.testing.assert_close(step(model, x, compiled), step(model, x))


def test_training_may_follow_inference_mode(family):
    size = (44, 52)  # no other test has cached anything for this size
    model = make(family, size)
    with torch.inference_mode():
        model.eval()(images(size))
    assert set(step(model.train(), images(size))[1]) == trainable(model)


class Host(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone
        self.head = nn.Linear(2, 2)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of tmp_path."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_load_path_fills_the_backbone(family, tmp_path, served, monkeypatch):
    source = Host(make(family))
    alone, whole = tmp_path / "model.safetensors", tmp_path / "whole.pth"
    save_file({key: value.contiguous() for key, value in source.backbone.state_dict().items()}, alone)
    torch.save({"state_dict": {f"module.{key}": value for key, value in source.state_dict().items()}}, whole)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, name, revision: tmp_path / name)

    def pretrained(checkpoint):
        def load(host):
            host.backbone.init_cfg = dict(type="Pretrained", checkpoint=checkpoint)
            host.backbone.init_weights()

        return load

    for load in (
        pretrained(alone),
        pretrained(f"{served}/whole.pth"),
        pretrained("hf:owner/name"),
        lambda host: load_start(host, alone),
        lambda host: load_model(host, whole),
        lambda host: load_checkpoint(host, str(whole)),
        lambda host: host.load_state_dict(source.state_dict()),
    ):
        host = Host(tiny(family))
        load(host)
        torch.testing.assert_close(host.backbone.state_dict(), source.backbone.state_dict(), rtol=0, atol=0)


def test_incomplete_and_foreign_weights_are_refused(family, tmp_path):
    model = tiny(family)
    state = model.state_dict()
    del state[max(state, key=lambda key: state[key].numel())]
    with pytest.raises(UserError, match="unfilled"):
        model.load_state_dict(state, strict=False)
    for other in {"swin", "pvtv2", "mpvit"} - {family}:
        torch.save(tiny(other).state_dict(), tmp_path / "other.pth")
        with pytest.raises(UserError, match="do not fit"):
            load_backbone(model, tmp_path / "other.pth")


def test_every_family_has_a_tiny_model():
    assert set(FAMILIES) == set(TINY)
