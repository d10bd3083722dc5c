"""The authors' `rfdetr` package as a second opinion. It is no dependency, so these skip without it."""

import pytest
import torch
from tiny_rfdetr import batch, scramble

from densevit.benchmark.models import random_model, relative_error
from densevit.benchmark.speed.rfdetr_peers import Package
from densevit.checkpoints.filling import load_model, match_state
from densevit.configure.loading import load_config

pytest.importorskip("rfdetr")
SIDE = 96


def pair(name, folder):
    options = dict(backbone=dict(image_size=SIDE), num_queries=10, groups=3, decoder_layers=2)
    config = load_config(name, dict(model=options))
    ours, peer = random_model(config, (SIDE, SIDE)), scramble(Package(config))
    torch.save(dict(model=peer.network.state_dict(), args=dict(class_names=["a"])), folder / "peer.pth")
    load_model(ours, folder / "peer.pth")
    return ours, peer


@pytest.mark.parametrize("name", ["rfdetr_small_coco", "rfdetr_seg_small_coco"])
def test_outputs_losses_and_gradients(name, tmp_path, monkeypatch):
    ours, peer = pair(name, tmp_path)
    images, samples = batch([(SIDE, SIDE)] * 2)
    with torch.no_grad():
        wide = torch.randn(1, 3, SIDE, 2 * SIDE)
        assert relative_error(ours.eval()(wide), peer.eval()(wide)) < 1e-4

    if ours.mask_head:  # for the proposals' masks the package has a projection that we leave out
        for model, layer in (
            (ours, "mask_head.pixels"),
            (peer.network, "segmentation_head.spatial_features_proj"),
        ):
            torch.nn.init.dirac_(model.get_submodule(layer).requires_grad_(False).weight)
            torch.nn.init.zeros_(model.get_submodule(layer).bias)
    points = torch.rand(1, 1000, 2)
    monkeypatch.setattr(
        torch, "rand", lambda masks, count, _, **options: points[:, :count].repeat(masks, 1, 1)
    )
    loss, expected = (model.parse_losses(model.train()(images, samples, "loss"))[0] for model in (ours, peer))
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    (loss + expected).backward()
    grads = {name: p.grad for name, p in peer.network.named_parameters() if p.grad is not None}
    wanted = match_state(ours, grads).given
    for key, parameter in ours.named_parameters():
        if parameter.requires_grad:
            assert (parameter.grad - wanted[key]).norm() <= 1e-4 * wanted[key].norm() + 1e-5, key
