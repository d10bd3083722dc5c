"""Where densevit keeps what it can find out again."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("DENSEVIT_CACHE") or user_cache_path("densevit"))
