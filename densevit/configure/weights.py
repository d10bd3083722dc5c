"""The trained weights that a config stands for."""

import os

from densevit.checkpoints.published import Published, metafile_weights, shipped_weights
from densevit.configure.loading import find_config, shipped_configs


def published_weights(config: str | os.PathLike[str]) -> Published | None:
    """Those of a shipped config or of an installed host's, by its name or its own file. A copy has none."""
    path = find_config(config).resolve()
    if path.stem in shipped_weights() and path == shipped_configs()[path.stem].resolve():
        return shipped_weights()[path.stem]
    return metafile_weights(path)
