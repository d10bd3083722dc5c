"""The best class at each pixel of one enlarged tile."""

from torch import Tensor
from torch.nn import functional as F

from densevit.ops.resampling import resize_tile


def best_classes(source: Tensor, down: Tensor, across: Tensor) -> Tensor:
    # A class that is below one other class all over the source cannot win anywhere in the tile.
    leader = source[:, :, source.sum((0, 1, 3)).argmax(), None]
    rivals = (~(source < leader).all((0, 1, 3))).nonzero()[:, 0]
    # On a CPU argmax is not vectorised, but max pooling is.
    classes_as_pixels = resize_tile(source[:, :, rivals], down, across).permute(0, 3, 2, 1)
    return rivals[F.max_pool2d(classes_as_pixels, (len(rivals), 1), return_indices=True)[1][..., 0, 0]]
