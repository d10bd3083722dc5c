"""Colours for classes that came without any."""

from colorsys import hsv_to_rgb

GOLDEN = 0.618034  # steps of this size keep neighbouring hues far apart, however many there are


def make_palette(count: int) -> list[tuple[int, ...]]:
    shades = ((0.75, 0.95), (0.9, 0.7), (0.45, 0.9))
    return [
        tuple(round(255 * part) for part in hsv_to_rgb((0.6 + label * GOLDEN) % 1, *shades[label % 3]))
        for label in range(count)
    ]
