"""mmdet's RoI extractor, over all levels at once."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmcv.ops import RoIAlign
from mmdet.models import roi_heads
from torch import Tensor, nn

from densevit.errors import UserError
from densevit.ops.roi_align import pyramid_roi_align
from densevit.registry import MODELS


@MODELS.register_module()
class SingleRoIExtractor(roi_heads.SingleRoIExtractor):
    """Takes maps in any memory layout. RoIs stay in float32, where mmdet rounds them to the maps' type."""

    def build_roi_layers(self, layer_cfg: Mapping[str, Any], featmap_strides: Sequence[int]) -> nn.ModuleList:
        """Keeps the layer's settings, and no layer: a compiled mmcv's would not take channels-last maps."""
        layer = super().build_roi_layers(layer_cfg, [1])[0]
        if type(layer) is not RoIAlign or layer.pool_mode != "avg" or len(set(layer.output_size)) > 1:
            raise UserError(
                "densevit.SingleRoIExtractor takes an averaging RoIAlign of square size. "
                "For another roi_layer, use mmdet's SingleRoIExtractor."
            )
        self.settings = (layer.output_size[0], layer.sampling_ratio, layer.aligned)
        return nn.ModuleList()

    def forward(self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None) -> Tensor:
        # A RoI that is not finite has no level.
        levels = self.map_roi_levels(rois, len(feats)).clamp(0, len(feats) - 1)
        if roi_scale_factor is not None and len(feats) > 1:
            rois = self.roi_rescale(rois, roi_scale_factor)
        return pyramid_roi_align(feats, self.featmap_strides[: len(feats)], rois, levels, *self.settings)
