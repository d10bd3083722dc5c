"""Checks the masks of one of mmseg's own data sets, which takes any value that it is given."""

from typing import Any

import numpy as np
from mmengine import Config

from densevit.configure.parts import class_counts
from densevit.data.checked import INIT
from densevit.data.findings import Findings, listing

SAMPLED = 100
_LOADER = "mmseg.datasets.transforms.loading.LoadAnnotations"


def check_host_masks(config: Config, dataset: Any, findings: Findings) -> None:
    """Reads evenly spaced masks as the pipeline does, and further ones until two classes have occurred."""
    steps = getattr(getattr(dataset, "pipeline", None), "transforms", ())
    load = next((s for s in steps if f"{type(s).__module__}.{type(s).__name__}" == _LOADER), None)
    heads = class_counts(config)
    if not load or not heads or not hasattr(dataset, "label_map"):
        return
    head, _, count = heads[0]
    samples = [each for each in dataset.load_data_list() if each.get("seg_map_path")]
    step, present, ignored = len(samples) // SAMPLED + 1, set[int](), head.get("ignore_index", 255)
    for done, index in enumerate(sorted(range(len(samples)), key=lambda index: index % step)):
        if done >= SAMPLED and len(present - {ignored}) > 1:
            return
        path = samples[index]["seg_map_path"]
        try:
            labels = load(dict(samples[index], seg_fields=[]))["gt_seg_map"]
        except OSError as error:
            return findings.fault(f"{path} cannot be read: {error.strerror or error}. {INIT}")
        if labels.ndim > 2:
            return findings.fault(f"{path} is in colours, and {type(dataset).__name__} needs labels. {INIT}")
        present.update(np.flatnonzero(np.bincount(labels.ravel())).tolist())
        if outside := [str(label) for label in sorted(present - {ignored}) if label >= max(count, 2)]:
            return findings.fault(
                f"{path} has the labels {listing(outside)}, outside the {count} classes. {INIT}"
            )
    if len(samples) > 1 and ignored in present and len(present) < 3:
        findings.fault(
            f"The masks beside {path} hold at most one class, as {type(dataset).__name__} ignores the label "
            f"{ignored} (reduce_zero_label={dataset.reduce_zero_label}). {INIT}"
        )
