"""Tells masks that number their objects from masks of classes."""

import os
from contextlib import suppress

import cv2
import numpy as np

from densevit.data.discovery.readings import INSTANCE_WORDS
from densevit.data.discovery.roles import spread, words_of
from densevit.data.masks import LOSSY_SUFFIXES, find_runs, read_codes
from densevit.errors import UserError

_LOOKED_AT = 40
_SIDE = 512


def are_instances(root: str, masks: list[str]) -> bool | None:
    """None if they could be either. An object is as a rule one region, and its number has no meaning."""
    values, pieces, areas = [], [], []
    for mask in spread(masks, _LOOKED_AT):
        with suppress(UserError):
            if mask.lower().endswith(LOSSY_SUFFIXES):
                return False
            codes = read_codes(os.path.join(root, mask))
            own = [code for code in find_runs(codes)[0].tolist() if code]
            own = own[:-1] if own[-1:] == [255] and 254 not in own else own
            values += [own] if own else []
            step = -(-max(codes.shape) // _SIDE)
            small = codes[::step, ::step]
            for code in spread(own, 10):
                regions = cv2.connectedComponentsWithStats((small == code).view(np.uint8))[2][
                    1:, cv2.CC_STAT_AREA
                ]
                pieces.append(regions.max(initial=0) >= 0.8 * regions.sum())
                areas.append(regions.sum() * step**2)
    most = max(map(len, values), default=0)
    if most < 2 or np.median(areas) < 6:  # the greys of a soft edge are scraps
        return False
    is_named = bool(INSTANCE_WORDS & set(words_of(masks[0])))
    whole = np.mean(pieces)
    counted = np.mean([own == [*range(1, len(own) + 1)] for own in values]) >= 0.95
    counts = len({len(own) for own in values})
    distinct = len({code for own in values for code in own})
    if is_named and (counted or whole > 0.7):
        return True
    if whole > 0.9 and len(values) > 4 and distinct > 0.9 * sum(map(len, values)):
        return True  # hardly a value comes twice
    if whole > 0.9 and distinct > 30:
        return True if counted or distinct > 200 or most > 30 else None
    if counted and counts > 1 and whole > 0.7:
        return True if counts > 3 else None
    return False
