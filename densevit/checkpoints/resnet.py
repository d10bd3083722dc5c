"""Bottleneck ResNet weights in the layout that torchvision, timm and OpenMMLab share."""

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import rename


def convert_resnet(state: State) -> State:
    return rename(
        state,
        [
            (r"^(conv1|bn1)\.", r"stem.\1."),
            (r"^layer(\d)\.(\d+)\.downsample\.", lambda m: f"stages.{int(m[1]) - 1}.{m[2]}.shortcut."),
            (r"^layer(\d)\.(\d+)\.", lambda m: f"stages.{int(m[1]) - 1}.{m[2]}.branch."),
        ],
    )
