import pytest
import torch
from mpvit_figures import error, images, official_state, thinned

from densevit import create_backbone
from densevit.errors import UserError
from densevit.ops import backend

SMALL = dict(widths=(16, 16, 24, 24), depths=(1, 2, 1, 1))


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("arch", "parameters"),
    [("tiny", 5_626_736), ("xsmall", 10_316_448), ("small", 22_603_400), ("base", 74_364_976)],
)
def test_parameter_counts_are_the_papers(arch, parameters):
    with torch.device("meta"):
        assert count(create_backbone(f"mpvit_{arch}")) == parameters


@pytest.mark.parametrize(
    ("switch", "with_classifier"),
    [
        (dict(embedding="parallel"), 10_606_728),
        (dict(interaction="sum"), 10_139_272),
        (dict(local_branch=False), 10_170_632),
    ],
)
def test_ablations_have_the_derived_counts(switch, with_classifier):
    with torch.device("meta"):
        assert count(create_backbone("mpvit_xsmall", **switch)) + 257 * 1000 == with_classifier


@pytest.mark.parametrize("arch", ["tiny", "xsmall", "small", "base"])
def test_official_weights_give_the_authors_outputs_and_gradients(arch, tmp_path):
    torch.save({"model": official_state(arch)}, tmp_path / "official.pth")
    model = create_backbone(f"mpvit_{arch}", tmp_path / "official.pth")
    (tmp_path / "official.pth").unlink()
    pixels = images().requires_grad_()

    for mode in ("eval", "train"):
        outputs = getattr(model, mode)()(pixels)
        for stage, output in enumerate(outputs):
            assert error(thinned(output), arch, f"{mode}{stage}") < 1e-4
    sum(output.square().mean() for output in outputs).backward()
    assert error(pixels.grad[:, :, ::8, ::8], arch, "train_input_grad") < 1e-4


@pytest.mark.parametrize(
    "switches",
    [{}, dict(embedding="parallel", interaction="sum"), dict(local_branch=False, paths=(1, 4, 2, 1))],
)
def test_fast_path_has_the_definitions_parameter_gradients(switches):
    from densevit import MPViT

    model, images = MPViT(SMALL, **switches).eval(), torch.randn(2, 3, 101, 90)
    gradients = []
    for name in ("auto", "plain"):
        with backend.using(name):
            outputs = model(images)
            assert [tuple(output.shape[2:]) for output in outputs] == [(26, 23), (13, 12), (7, 6), (4, 3)]
            gradients.append(
                torch.autograd.grad(sum(o.square().sum() for o in outputs), [*model.parameters()])
            )
    for fast, plain in zip(*gradients, strict=True):
        torch.testing.assert_close(fast, plain, rtol=1e-3, atol=1e-4 * plain.abs().max() + 1e-7)


def test_each_path_of_each_sample_is_dropped_independently():
    from densevit import MPViT

    residual = MPViT(SMALL, drop_path_rate=0.5).stages[3].blocks[0].mlp
    tokens = torch.randn(64, 2, 2, 3, 24)
    dropped = (residual(tokens) == tokens).all(dim=(1, 2, 4))
    assert 0.35 < dropped.float().mean() < 0.65
    assert (dropped.any(1) != dropped.all(1)).any()


@pytest.mark.parametrize(
    "mistake", [dict(embedding="serial"), dict(interaction="add"), dict(paths=(2, 0, 3, 3)), dict(paths=(2,))]
)
def test_mistaken_switches_are_named(mistake):
    with pytest.raises(UserError, match=next(iter(mistake))):
        create_backbone("mpvit_tiny", **mistake)
