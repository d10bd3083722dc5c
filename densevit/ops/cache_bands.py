"""Splits work into bands whose temporaries stay in a CPU's cache."""

import torch

# Elements per thread. Larger temporaries also come as fresh pages, which cost more than their arithmetic.
BAND_ELEMENTS = 2**19


def cache_bands(count: int, elements_each: int, device: torch.device, least: int = 1) -> list[slice]:
    """Even slices of `count` items, of about `least` items or more. Other devices take all at once."""
    if device.type != "cpu":
        return [slice(0, count)]
    size = max(BAND_ELEMENTS * torch.get_num_threads() // elements_each, least)
    bands = max(count // size, 1)
    return [slice(count * band // bands, count * (band + 1) // bands) for band in range(bands)]
