"""The ten analyses as the report names and explains them. The command's help reads this, so it is plain."""

from typing import NamedTuple


class Entry(NamedTuple):
    title: str
    reading: str
    quick: bool = True


# Each name is also that of a module here, which has a `draw`.
ANALYSES = {
    "fourier": Entry(
        "Fourier amplitude",
        "Above, the log amplitude at each unit's highest frequency, relative to frequency zero: a unit that "
        "lowers it is a low-pass filter, and one that raises it a high-pass filter. Below, the whole "
        "spectra. Smaller maps score higher by themselves, so compare units of equal size.",
    ),
    "variance": Entry(
        "Feature-map variance",
        "How much each unit's features vary over positions. A unit that lowers it averages the map, as an "
        "ensemble averages predictions.",
    ),
    "cka": Entry(
        "Similarity of units (CKA)",
        "1 means that two units see the same likenesses among images. A bright square is a run of units "
        "that changes the representation little. A second row compares the first model with each other one.",
    ),
    "attention": Entry(
        "Attention and positions",
        "Averaged over one batch. From the top: how far each unit's attention reaches (grey dots are "
        "heads); the second block's matrix, where a diagonal band means local attention; the same as a "
        "small map for each query; and how alike the position vectors are, as a small map for each "
        "position.",
    ),
    "fit": Entry(
        "Fit against generalisation",
        "A variant below and to the left of another is better optimised. One below and to the right is "
        "regularised. The loss is the NLL for a classifier, and the task's own otherwise.",
    ),
    "trajectory": Entry(
        "Training trajectory",
        "The run goes from radius 1 at its first checkpoint to the centre at its last. The angle is how far "
        "it strays from the straight line between them.",
    ),
    "hessian": Entry(
        "Hessian spectrum",
        "The five eigenvalues of largest magnitude in each batch. NEP, the share that is negative, measures "
        "non-convexity. APE, the mean of the positive ones, measures sharpness.",
        quick=False,
    ),
    "landscape": Entry(
        "Loss landscape",
        "The loss on a random plane through the weights, where a step of 1 moves each filter by its own "
        "length. A wider basin is flatter. The weight penalty can outweigh the loss, so the cuts below "
        "leave it out.",
        quick=False,
    ),
    "lesions": Entry(
        "Lesions",
        "The change in score when one unit is removed. The longer its stem, the more the model depends on "
        "it.",
        quick=False,
    ),
    "noise": Entry(
        "Band-limited noise",
        "The change in score under noise from one band of frequencies. A model loses most where it looks "
        "most. Higher bands carry more energy, so compare models within a band.",
        quick=False,
    ),
}
QUICK = [name for name, entry in ANALYSES.items() if entry.quick]
