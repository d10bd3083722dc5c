import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from densevit.evaluation.confusion import WRONG, Confusion, brief
from densevit.evaluation.review import WORST_IMAGES, Example, Worst


def test_many_false_detections_look_as_bad_as_they_are():
    """Spread over the classes, they are a small share of their own row."""
    hits, false = ([*range(20)], [*range(20)], [10] * 20), ([20] * 20, [*range(20)], [90] * 20)
    confusion = Confusion.of(*np.hstack([hits, false]), "abcdefghijklmnopqrst", "objects", True)
    grid = confusion.grid(24)
    assert abs(grid.colours[-1, :-1].astype(int) - WRONG).max() < 25
    assert grid.colours[range(20), range(20)].min() > 190
    assert confusion.summary().startswith("200 detections are right and 1,800 wrong")


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 7)), min_size=1), st.integers(1, 9))
def test_a_shortened_matrix_keeps_every_count(pairs, most):
    grid = Confusion.of(*zip(*pairs, strict=True), 3, "abcdefgh", "objects", True).grid(most)
    assert grid.counts.sum() == 3 * len(pairs) and len(grid.names) <= most + 2
    for name, row in zip(grid.names, grid.counts, strict=True):
        if name in tuple("abcdefgh"):
            assert row.sum() == 3 * sum("abcdefgh?"[true] == name for true, _ in pairs)


def test_only_the_worst_are_held_and_each_once():
    worst, order = Worst(), np.random.default_rng(0).permutation(500).tolist()
    for badness in [*order, 499]:
        worst.offer(badness, Example, f"{badness}.png", "", None, None)
        assert len(worst.held) <= WORST_IMAGES
    assert [each.path for each in worst.gather()] == [f"{499 - n}.png" for n in range(WORST_IMAGES)]


def test_large_counts_are_shortened():
    assert [*map(brief, (9_999, 12_345, 999_999, 2_500_000_000))] == ["9,999", "12.3k", "1M", "2.5G"]
