import re

import pytest
import torch
import torchvision
from tiny_detr import randomise

import densevit
from densevit.checkpoints.filling import load_backbone
from densevit.errors import UserError

DEPTHS = [1, 1, 1, 2]


@pytest.mark.parametrize("dilated", [False, True])
@pytest.mark.parametrize("kind", ["ResNet", "FrozenResNet"])
def test_it_equals_torchvisions(tmp_path, kind, dilated):
    reference = torchvision.models.ResNet(
        torchvision.models.resnet.Bottleneck, DEPTHS, replace_stride_with_dilation=[False, False, dilated]
    )
    source = tmp_path / "weights.pth"
    torch.save(randomise(reference).eval().state_dict(), source)
    make, init_cfg = getattr(densevit, kind), dict(type="Pretrained", checkpoint=source)
    backbone = make(dict(depths=DEPTHS), dilated=dilated, init_cfg=init_cfg).eval()
    backbone.init_weights()
    images = torch.randn(1, 3, 67, 93)
    expected = torch.nn.Sequential(*list(reference.children())[:-2])(images)
    torch.testing.assert_close(backbone(images)[-1], expected)
    assert expected.shape[2] == -(-67 // backbone.out_strides[-1])
    with pytest.raises(UserError, match="more blocks"):
        load_backbone(make(dict(depths=(1, 1, 1, 1))), source)


def test_frozen_weights_of_format_1_open():
    saved, backbone = (randomise(densevit.FrozenResNet(dict(depths=DEPTHS, width=2))) for _ in range(2))
    state = {
        re.sub(r"(?<=stem)\.conv1|\.branch|(?<=shortcut)\.0", "", key): value
        for key, value in saved.state_dict().items()
    }
    assert {"stem.scale", "stages.3.1.conv2.weight", "stages.0.0.shortcut.shift"} <= set(state)
    backbone.load_state_dict(state)
    torch.testing.assert_close(backbone.state_dict(), saved.state_dict(), rtol=0, atol=0)
