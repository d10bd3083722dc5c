import pytest
from mmengine.optim import build_optim_wrapper
from mmseg.models import BEiT
from tiny_backbones import TINY, tiny
from torch import nn

from densevit.engine.optimizer import build_optimizer
from densevit.errors import UserError

ADAMW = dict(type="AdamW", lr=1.0, weight_decay=0.05)


def settings(backbone, constructor, build=build_optimizer, **paramwise):
    """The rate and the weight decay of each parameter, by its name."""
    model = nn.ModuleDict(dict(backbone=backbone, head=nn.Linear(2, 2)))
    wrapper = build(model, dict(optimizer=ADAMW, constructor=constructor, paramwise_cfg=paramwise))
    found = {p: (g["lr"], g["weight_decay"]) for g in wrapper.optimizer.param_groups for p in g["params"]}
    return {name.removeprefix("backbone."): found[p] for name, p in model.named_parameters()}


def test_a_vit_gets_the_rates_that_mmseg_gives_its_beit():
    beit = BEiT(32, 8, embed_dims=16, num_layers=4, num_heads=2)
    options = dict(constructor="mmseg.LayerDecayOptimizerConstructor", num_layers=4, layer_decay_rate=0.5)
    theirs, ours = settings(beit, **options), settings(tiny("vit"), **options)

    def under(found, prefix):
        return {value for name, value in found.items() if name.startswith(prefix)}

    for one, other in [
        ("patch_embed",) * 2,
        ("head",) * 2,
        *((f"layers.{n}", f"blocks.{n}") for n in range(4)),
    ]:
        assert under(theirs, one) == under(ours, other) != set()
    assert ours["pos_embed"] == ours["cls_token"] == (0.5**5, 0)


@pytest.mark.parametrize("family", TINY)
def test_the_rate_rises_block_by_block_in_every_family(family):
    backbone, blocks = tiny(family), TINY[family].get("depth") or sum(TINY[family]["depths"])
    found = settings(backbone, "mmdet.LearningRateDecayOptimizerConstructor", decay_rate=0.5, num_layers=12)
    assert {rate for rate, _ in found.values()} == {0.5**n for n in range(blocks + 2)}
    names = {parameter: name for name, parameter in backbone.named_parameters()}
    rates = [
        found[names[next(u.branch.parameters())]][0] for u in backbone.units() if u.branch and not u.path
    ]
    assert rates == sorted(rates) and (rates[0], rates[-1]) == (0.5**blocks, 0.5)


def test_decay_by_stage_in_a_stock_runner():
    options = dict(decay_rate=0.5, decay_type="stage_wise")
    found = settings(tiny("swin"), "densevit.LayerDecayOptimizerConstructor", build_optim_wrapper, **options)
    parts = ["stem", *(f"stages.{n}" for n in range(4)), "out_norms"]
    rates = [{rate for name, (rate, _) in found.items() if name.startswith(part)} for part in parts]
    assert rates == [{0.5**n} for n in range(5, -1, -1)]


def test_a_backbone_of_unknown_depth_is_refused():
    with pytest.raises(UserError, match="does not know the layers of Linear"):
        settings(nn.Linear(2, 2), "mmseg.LearningRateDecayOptimizerConstructor", decay_rate=0.5, num_layers=2)
