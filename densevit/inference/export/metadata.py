"""What an exported file says of its model, as text for ONNX's metadata."""

import json
from contextlib import suppress
from typing import Any

from densevit import __version__
from densevit.checkpoints.format import plain
from densevit.checkpoints.normalisation import normalisation_of
from densevit.configure.parts import test_set_of, type_name
from densevit.configure.writing import config_text
from densevit.data.image_kind import ImageKind
from densevit.errors import UserError
from densevit.inference.export.networks import Network
from densevit.tasks import task_of
from densevit.trained import TrainedModel
from densevit.trained.vetting import vetted_config


def describe(network: Network) -> dict[str, str]:
    entries = _stated_input(network) | dict(precision="fp32")
    if trained := network.trained:
        steps = test_set_of(trained.config).get("pipeline") or ()
        values = dict(
            classes=trained.naming.classes,
            preprocessing=[step for step in steps if not type_name(step).startswith(("Load", "Pack"))],
            threshold=trained.naming.threshold if task_of(trained.config).name == "detection" else None,
            meta=_meta(trained),
        )
        entries |= {key: json.dumps(plain(value)) for key, value in values.items() if value is not None}
    return entries


def _stated_input(network: Network) -> dict[str, str]:
    layout = f"from 0 to 255, batch x {network.channels} x height x width"
    if not (kind := ImageKind.of(network.image_kind)):
        return dict(input=f"float32 RGB {layout}")
    low, high = kind.bounds.tolist()
    order = "one band three times" if kind.bands == 1 else "bands in the files' order"
    return dict(
        input=f"float32 {order}, {layout}: floor(256 * (value - low) / (high - low)), clipped, and 0 for NaN",
        image_kind=json.dumps(dict(bands=kind.bands, dtype=kind.dtype, low=low, high=high)),
    )


def _meta(trained: TrainedModel) -> dict[str, Any]:
    """A checkpoint's. The file is to be given away, so its config has only the model and the data."""
    meta = {key: trained.meta[key] for key in ("scores", "distilled_from") if key in trained.meta}
    naming = trained.naming
    classes = dict(classes=naming.classes, palette=naming.palette, category_ids=naming.category_ids)
    meta |= dict(dataset_meta=classes, normalisation=normalisation_of(trained.model))
    for with_data in (False, True):  # a data set of the user's own fails only the second
        with suppress(UserError):
            meta["cfg"] = config_text(vetted_config(trained.config.to_dict(), "", with_data))
    return meta | dict(densevit_version=__version__)
