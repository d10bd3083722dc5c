"""Each analysis on a case whose answer is known exactly."""

import math
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from tiny_backbones import tiny
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from densevit.analysis.attention import attention_maps, locality, position_similarity
from densevit.analysis.cka import CKA, cka, hsic
from densevit.analysis.common import NotApplicable
from densevit.analysis.fit import fit_and_error
from densevit.analysis.fourier import fourier
from densevit.analysis.hessian import hessian_spectrum
from densevit.analysis.landscape import loss_landscape
from densevit.analysis.lesions import lesions
from densevit.analysis.noise import band_pass, noise_robustness, ring
from densevit.analysis.trajectory import trajectory
from densevit.analysis.variance import variance
from densevit.layers.peg import PEG
from densevit.layers.positions import sincos
from densevit.layers.residual import Residual
from densevit.layers.token_attention import Attention
from densevit.layers.units import Unit, channels_last, residual_units


class Chain(nn.Sequential):
    """Each layer is a unit."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.anchor = nn.Parameter(torch.zeros(()))

    def units(self):
        return [Unit("conv", layer) for layer in self]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def only_unit(analysis, maps):
    return analysis(Chain(nn.Identity()), [maps])["units"][0]


def weights(values):
    return nn.ParameterDict(dict(w=nn.Parameter(torch.as_tensor(values, dtype=torch.float64))))


@pytest.mark.parametrize("decay", [0, 0.05])
def test_hessian_of_a_diagonal_form(decay):
    diagonal = torch.tensor([5, -4, 3, 2, -1, 0.5, 0.1])

    def loss(model, batch):
        return (diagonal * model["w"] ** 2).sum() / 2

    result = hessian_spectrum(weights(torch.randn(7)), loss, [None], decay)
    assert result["eigenvalues"] == [approx(np.array([5, -4, 3, 2, -1]) + decay)]
    assert result["nep"] == approx(0.4)
    assert result["ape"] == approx(10 / 3 + decay)


def test_hessian_separates_opposite_values_and_may_have_no_positive_one():
    def loss(model, diagonal):
        return (diagonal * model["w"] ** 2).sum() / 2

    model = weights(torch.randn(7))
    pair = hessian_spectrum(model, loss, [torch.tensor([4, -4, 1, 0.5, 0.4, 0.2, 0.1])], top=2)
    assert sorted(pair["eigenvalues"][0]) == approx([-4, 4])
    concave = hessian_spectrum(model, loss, [-torch.arange(1.0, 8)])
    assert (concave["nep"], concave["ape"]) == (1, None)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-5), (torch.float32, 1e-3)])
def test_hessian_of_a_tiny_network_matches_the_explicit_matrix(dtype, error):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.attention, self.head = nn.Conv2d(3, 4, 2, 2), Attention(4, 2), nn.Linear(4, 3)

        def forward(self, images):
            x = F.gelu(self.stem(images)).flatten(2).mT
            return self.head((x + self.attention(x, (2, 2))).mean(1))

    model = Network().to(dtype=dtype, memory_format=torch.channels_last)
    images, labels = 3 * torch.randn(6, 3, 4, 4, dtype=dtype), torch.arange(6) % 3
    own = dict(model.named_parameters())

    def of_vector(vector):
        parts = vector.split([weight.numel() for weight in own.values()])
        state = {name: part.view(own[name].shape) for name, part in zip(own, parts, strict=True)}
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            logits = torch.func.functional_call(model, state, images)
        return F.cross_entropy(logits, labels) + 0.05 / 2 * vector.square().sum()

    vector = torch.cat([weight.detach().flatten() for weight in own.values()])
    matrix = torch.autograd.functional.hessian(of_vector, vector)
    expected = sorted(torch.linalg.eigvalsh(matrix).tolist(), key=abs, reverse=True)[:5]
    result = hessian_spectrum(model, lambda model, x: F.cross_entropy(model(x), labels), [images], 0.05)
    assert result["eigenvalues"][0] == approx(expected, rel=error)


def test_hessian_refuses_an_operation_without_a_second_derivative():
    class Once(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(once_differentiable(lambda ctx, grad: grad.clone()))

    def loss(model, batch):
        return Once.apply(model["w"]).square().sum() + (model["w"] ** 4).sum()

    with pytest.raises(NotApplicable, match="no second derivative"):
        hessian_spectrum(weights(torch.randn(7)), loss, [None])


@pytest.mark.parametrize("seed", [0, 1])
def test_landscape_of_a_squared_norm(seed):
    model = weights(torch.randn(4, 6))
    before = model["w"].clone()
    result = loss_landscape(model, lambda model, _: model["w"].square().sum() / 2, [None], 0.5, seed=seed)
    steps, norm = np.array(result["steps"]), before.square().sum().item()
    assert len(steps) == 21
    for key, scale in (("loss", 1), ("surface", 1.5)):
        cut = np.array(result[key])[:, 10]
        assert cut + cut[::-1] - 2 * cut[10] == approx(scale * steps**2 * norm)
    assert np.min(result["surface"]) == 0
    assert torch.equal(model["w"], before)


def test_landscape_moves_each_filter_by_its_length_and_leaves_tables_alone():
    model, seen = tiny("swin", absolute_position=True), []

    def loss(probe, batch):
        seen.append({name: value.clone() for name, value in probe.state_dict().items()})
        return torch.ones(())

    loss_landscape(model, loss, [None], points=3)
    for name, value in model.state_dict().items():
        step = seen[1][name] - value  # at (-1, 0)
        if value.ndim < 2 or name.endswith(("pos_embed", "relative_bias")):
            assert not step.any(), name
        else:
            torch.testing.assert_close(step.flatten(1).norm(dim=1), value.flatten(1).norm(dim=1))


@pytest.mark.parametrize(
    ("points", "radii", "angles"),
    [
        ([(2, 0), (0, 1), (0, 0)], [1, 0.5, 0], [0, math.pi / 2, 0]),
        ([(4, 7), (3, 5), (2, 3), (1, 1)], [1, 2 / 3, 1 / 3, 0], [0, 0, 0, 0]),
    ],
)
def test_trajectory(tmp_path, points, radii, angles):
    paths = [tmp_path / f"{index}.pth" for index in range(len(points))]
    for path, point in zip(paths, points, strict=True):
        torch.save(weights(point).state_dict(), path)
    result = trajectory(weights([9, 9]), paths)
    assert result["radius"] == approx(radii)
    assert result["angle"] == approx(angles, abs=1e-7)


def test_fourier_of_an_impulse_and_a_box():
    impulse, box = torch.zeros(2, 1, 1, 8, 8)
    impulse[..., 3, 5], box[..., :2, :2] = 1, 0.25
    assert only_unit(fourier, impulse)["amplitudes"] == approx([0] * 4, abs=1e-6)
    unit = only_unit(fourier, box)
    assert unit["amplitudes"] == approx([0, -0.15835, -0.69315, -1.92109], abs=2e-5)
    assert (unit["level"], unit["frequencies"]) == (unit["amplitudes"][-1], [0, 0.25, 0.5, 0.75])
    with pytest.raises(NotApplicable, match="square"):
        only_unit(fourier, torch.ones(1, 1, 4, 6))


@given(side=st.integers(2, 15), first=st.integers(1, 4))
def test_streamed_means_equal_the_definitions(side, first):
    maps = torch.randn(5, 3, side, side, dtype=torch.float64, generator=torch.Generator().manual_seed(side))
    model, batches = Chain(nn.Identity()), [maps[:first], maps[first:]]
    diagonal = (torch.fft.fft2(maps).abs() + 1e-6).log().mean((0, 1)).diagonal()[: math.ceil(side / 2)]
    assert fourier(model, batches)["units"][0]["amplitudes"] == approx((diagonal - diagonal[0]).tolist())
    assert variance(model, batches)["units"][0]["variance"] == approx(maps.var((2, 3)).mean().item())


def test_noise_bands():
    assert [ring((224, 224), f * math.pi).sum() for f in (0.1, 0.5, 0.9)] == [1232, 6660, 11200]
    inside, outside = (
        (2 * math.pi * n / 224 * torch.arange(224.0).double()).cos().expand(224, -1) for n in (56, 10)
    )
    torch.testing.assert_close(band_pass(inside, math.pi / 2), inside)
    torch.testing.assert_close(band_pass(outside, math.pi / 2), torch.zeros_like(outside))


def test_noise_has_the_energy_of_its_band_and_none_at_strength_zero():
    def energy(model):
        return model(torch.zeros(2, 3, 224, 224)).square().mean().item()

    assert noise_robustness(nn.Identity(), energy, strength=0)["changes"] == [0] * 9
    result = noise_robustness(nn.Identity(), energy, frequencies=[0.5])
    # The ring is one bin off centre, and the real part halves the bins that lack their mirror image.
    mask = torch.fft.ifftshift(ring((224, 224), math.pi / 2)).double()
    gains = (mask + mask.flip(0, 1).roll((1, 1), (0, 1))) / 2
    assert result["changes"][0] == approx(0.7**2 * gains.square().mean().item(), rel=0.03)


def test_variance():
    board = (torch.arange(4)[:, None] + torch.arange(4)) % 2 * 2.0 - 1
    assert only_unit(variance, board[None, None])["variance"] == approx(16 / 15)
    assert only_unit(variance, torch.full((2, 3, 4, 4), 7.0))["variance"] == 0
    uniform = Attention(4, 2)
    uniform.qkv.weight.data[:4], uniform.qkv.bias.data[:4] = 0, 0
    averaged = uniform(torch.randn(2, 16, 4), (4, 4)).mT.unflatten(2, (4, 4))
    assert only_unit(variance, averaged.detach())["variance"] == approx(0, abs=1e-12)


def test_cka_of_five_numbers():
    x, y = torch.tensor([[1.0, 2, 3, 4, 5], [1, 3, 2, 5, 4]]).view(2, 5, 1, 1, 1)
    grams = torch.stack([CKA().measure(x), CKA().measure(y)])
    assert hsic(grams, grams).flatten().tolist() == approx([31 / 6, 97 / 30, 97 / 30, 31 / 6])
    between = cka(Chain(nn.Identity()), [x], Chain(Function(lambda x: x[[0, 2, 1, 4, 3]])))
    assert between["matrix"] == [[approx(97 / 155)]]


def test_cka_ignores_rotation_scale_and_offset():
    rotation = torch.linalg.qr(torch.randn(6, 6)).Q
    changes = (lambda x: x @ rotation, lambda x: 30 * x, lambda x: x + 1e4)
    model = Chain(nn.Identity(), *map(Function, changes))
    assert np.array(cka(model, torch.randn(3, 8, 2, 1, 6))["matrix"]) == approx(np.ones((4, 4)), abs=1e-4)


def test_cka_sums_over_batches_before_dividing():
    def estimate(x, y):
        k, m = ((z.flatten(1) @ z.flatten(1).T).fill_diagonal_(0) for z in (x, y))
        n = len(k)
        return (
            ((k @ m).trace() + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2))
            / n
            / (n - 3)
        )

    batches = [scale * torch.randn(n, 2, 3, 3).double() for n, scale in ((4, 1), (7, 3))]
    xy, xx, yy = (
        sum(estimate(f(x), g(x)) for x in batches) for f, g in [(abs, F.relu), (abs, abs), (F.relu, F.relu)]
    )
    result = cka(Chain(Function(abs)), [*batches, batches[0][:3]], Chain(nn.ReLU()))
    assert result["matrix"] == [[approx((xy / (xx * yy).sqrt()).item())]]
    with pytest.raises(NotApplicable, match="at least 4"):
        cka(Chain(nn.ReLU()), [batches[0][:3]])


def test_lesions_of_scalar_units():
    class Scalars(nn.Sequential):
        def units(self):
            return residual_units(self)

    model = Scalars(*(Residual("mlp", nn.Identity(), Function(lambda x, a=a: a * x)) for a in (1, 2, 3)))
    result = lesions(model, lambda model: model(torch.ones(())).item())
    assert [result["clean"] + unit["change"] for unit in result["units"]] == [12, 8, 6]
    assert result["clean"] == 24


def test_removing_a_branch_that_ends_in_zeros_changes_nothing():
    model, images = tiny("vit"), torch.randn(1, 3, 64, 96)
    model.blocks[1].mlp.branch.fc2.weight.data.zero_()
    result = lesions(model, lambda model: model(images)[-1].square().sum().item())
    assert [unit["name"] for unit in result["units"] if unit["change"] == 0] == ["mlp 2"]


def test_locality_on_a_two_by_two_grid():
    assert locality(torch.eye(4), (2, 2)) == 0
    assert locality(torch.full((4, 4), 0.25), (2, 2)) == approx((2 + math.sqrt(2)) / 4)
    # With a class token, which must be dropped from uniform weights.
    model = tiny("vit", (16, 16))
    model.blocks[1].attention.branch.qkv.weight.data.zero_()
    result = attention_maps(model, [torch.randn(2, 3, 16, 16), torch.randn(1, 3, 16, 16)])
    assert result["units"][1]["heads"] == approx([(2 + math.sqrt(2)) / 4] * 2)
    assert np.array(result["attention"]["matrix"]) == approx(np.full((4, 4), 0.25))


def test_sincos_similarity_depends_only_on_the_offset():
    cosines = np.reshape(position_similarity(sincos(torch.empty(1, 4, 5, 16)))["matrix"], (4, 5, 4, 5))
    for y, x, v, u in product(range(4), range(5), repeat=2):
        assert cosines[y, x, v, u] == approx(cosines[0, 0, abs(y - v), abs(x - u)], abs=1e-6)
    assert cosines[0, 0, 0, 0] == approx(1)
    assert cosines[0, 0, 2, 2] < 0.9


def test_position_vectors_of_a_peg_are_its_convolution():
    class Pegged(nn.Module):
        def __init__(self):
            super().__init__()
            self.peg = PEG(2)

        def forward(self, images):
            return self.peg(images.permute(0, 2, 3, 1))

        def units(self):
            return [Unit("stem", self.peg, channels_last)]

    # The second channel is 1 everywhere, so that cosines reveal the first.
    model = Pegged()
    model.peg.proj.weight.data = torch.stack([torch.ones(1, 3, 3), torch.zeros(1, 3, 3)])
    model.peg.proj.bias.data = torch.tensor([0.0, 1])
    vectors = F.normalize(torch.tensor([[f, 1.0] for f in (4, 6, 4, 6, 9, 6, 4, 6, 4)]).double(), dim=1)
    result = attention_maps(model, [torch.ones(2, 2, 3, 3)])
    assert np.array(result["positions"]["matrix"]) == approx((vectors @ vectors.T).numpy())


def test_uniform_predictions_have_the_log_of_the_classes_as_nll():
    model = nn.Linear(3, 7)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    batches = [(torch.randn(n, 3), torch.arange(n)) for n in (5, 2)]
    corrupted = dict(fog=lambda model: 10, snow=lambda model: 20)
    result = fit_and_error(
        model, lambda model, b: F.cross_entropy(model(b[0]), b[1]), batches, lambda _: 30, corrupted=corrupted
    )
    assert (result["training_loss"], result["test_error"], result["robustness"]) == approx(
        (math.log(7), 70, 15)
    )
