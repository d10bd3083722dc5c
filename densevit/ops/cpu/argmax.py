"""The best class at each pixel of one enlarged tile."""

from torch import Tensor


def best_classes(source: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """[h, 1, K, w] by the matrices [H, h] and [W, w] to [H, W]."""
    classes = source[:, 0].transpose(0, 1).contiguous()
    # A class that is below one other class all over the source cannot win anywhere in the tile.
    leader = classes[classes.sum((1, 2)).argmax()]
    rivals = (~((classes - leader).amax((1, 2)) < 0)).nonzero()[:, 0]
    tile = down @ (classes.index_select(0, rivals) @ across.T)
    # On a CPU argmax is not vectorised, but the least label is, once the losers' have been made too large.
    losers = tile.lt_(tile.amax(0)).mul_(len(classes))
    return losers.add_(rivals.to(tile.dtype)[:, None, None]).amin(0).long()
