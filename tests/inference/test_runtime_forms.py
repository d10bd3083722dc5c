"""The forms that convolutions take for prediction on a CPU compute what the convolutions do."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from tiny_detr import randomise
from torch.nn import functional as F

from densevit.layers.convolutions import allow_packing
from densevit.models.backbones.resnet import FrozenResNet
from densevit.ops.cpu import packed
from densevit.runtimes import graph, sessions, winograd

SHAPES = [(1, 16, 20), (3, 9, 6), (2, 1, 1), (1, 2, 23), (1, 7, 5)]


@pytest.fixture(autouse=True)
def winograd_for_all(monkeypatch):
    monkeypatch.setattr(winograd, "LEAST_CHANNELS", dict(f32=1, bf16=1))
    for module, name in [(winograd, "LEAST_CHANNELS_OF_FREE_SIZE"), (packed, "LEAST_CHANNELS")]:
        monkeypatch.setattr(module, name, 1)
    for module in (winograd, packed):
        monkeypatch.setattr(module, "LEAST_PIXELS", 1)


def convolutions():
    """Two in a row, a second reader of the first's result, shared weights, and a stride."""
    torch.manual_seed(0)
    weights = dict(a=torch.randn(6, 4, 3, 3), bias=torch.randn(6), b=torch.randn(6, 6, 3, 3))

    def definition(images):
        first = F.conv2d(images, weights["a"], weights["bias"], padding=1).relu()
        second = F.conv2d(first, weights["b"], padding=1)
        third = F.conv2d(second.relu(), weights["b"], padding=1) + second
        return F.conv2d(third + first, weights["b"], padding=1, stride=2)

    same = dict(pads=[1] * 4)
    nodes = [
        helper.make_node("Conv", ["images", "a", "bias"], ["raw"], **same),
        helper.make_node("Relu", ["raw"], ["first"]),
        helper.make_node("Conv", ["first", "b"], ["second"], **same),
        helper.make_node("Relu", ["second"], ["positive"]),
        helper.make_node("Conv", ["positive", "b"], ["branch"], **same),
        helper.make_node("Add", ["branch", "second"], ["third"]),
        helper.make_node("Add", ["third", "first"], ["total"]),
        helper.make_node("Conv", ["total", "b"], ["output"], strides=[2, 2], **same),
    ]
    nodes += [helper.make_node("Conv", ["images", "a", "bias"], ["last"], **same)]
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("output", "last")]
    start = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 4, "height", "width"])
    stored = [numpy_helper.from_array(weight.numpy(), name) for name, weight in weights.items()]
    whole = helper.make_graph(nodes, "convolutions", [start], ends, stored)
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", 18)])
    return model.SerializeToString(), lambda x: dict(
        output=definition(x), last=F.conv2d(x, weights["a"], weights["bias"], padding=1)
    )


@pytest.mark.parametrize("bf16", [False, True])
def test_openvino_computes_the_convolutions_in_winograds_form(bf16):
    model, definition = convolutions()
    model = graph._in_bf16(model) if bf16 else model
    edited = sessions._core().read_model(model)
    winograd.use_winograd(edited)
    left = sum(node.get_type_name() == "Convolution" for node in edited.get_ops())
    assert left == (4 if bf16 and torch.cpu._is_amx_tile_supported() else 1)

    session = sessions.start(sessions.OPENVINO, model, hint="dynamic" if bf16 else "f32")
    for batch, *size in [*SHAPES, *SHAPES[1:2] * 2]:  # a recurring shape is compiled apart
        images = torch.randn(batch, 4, *size)
        found = session(images.numpy())
        for name, wanted in definition(images).items():
            np.testing.assert_allclose(
                found[name], wanted, atol=(0.03 if bf16 else 2e-5) * wanted.abs().max()
            )


def resnets(**options):
    """One that may pack its weights, and a copy that may not."""
    torch.manual_seed(0)
    ours = randomise(FrozenResNet(dict(depths=(2, 2, 1, 2), width=4), out_indices=range(4), **options)).eval()
    allow_packing(ours)
    with torch.no_grad():
        if not packed.suits(torch.zeros(1)):
            pytest.skip("packed weights are for x86 CPUs")
        for _ in range(2):
            ours(torch.randn(1, 3, 64, 64))
    return ours, deepcopy(ours)


def assert_close(found, wanted, tolerance=2e-5):
    for one, other in zip(found, wanted, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance * float(other.abs().max()))


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, dict(dilated=True, widths=(4, 8, 8, 8))])
def test_a_resnet_on_packed_weights_gives_the_same_maps(options, monkeypatch):
    ours, theirs = resnets(**options)
    monkeypatch.setattr(ours.stages[1][1], "forward", None)  # only the packed form can run
    for batch, *size in SHAPES:
        allow_packing(ours)
        images = torch.randn(batch, 3, *(5 * side for side in size))
        for each in (images, images.flip(2), images[:, :, 1:]):  # plain, packed and plain weights again
            assert_close(ours(each), theirs(each))
    for _ in range(2 * torch.cpu._is_avx512_bf16_supported()):
        with torch.autocast("cpu"):
            assert_close(ours(images), theirs(images), 0.05)


@torch.no_grad()
def test_packed_weights_follow_a_change_and_give_way_to_a_hook():
    ours, theirs = resnets()
    images = torch.randn(1, 3, 64, 64)
    ours.load_state_dict(randomise(theirs).state_dict() | {"stages.2.0.branch.conv2.shift": torch.ones(16)})
    theirs.load_state_dict(ours.state_dict())
    assert_close(ours(images), theirs(images))
    for model in (ours, theirs):
        model.stages[1][0].branch.relu1.register_forward_hook(lambda _, __, output: 2 * output)
    assert_close(ours(images), theirs(images))
