"""Imports the optional libraries of export, with their telemetry off."""

import os
from importlib import import_module
from importlib.util import find_spec
from threading import Lock
from typing import Any
from unittest.mock import patch

from densevit.errors import UserError

# OpenVINO, NNCF and ONNX Runtime report their use unless these say otherwise. Each reads them on import.
NO_TELEMETRY = dict(CI="true", NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
_TURN = Lock()  # or one thread could take another's variables for the user's


def library(name: str) -> Any:
    """The module. The environment is afterwards as it was before."""
    if not find_spec(name):
        raise UserError(f"This needs the package {name}. Run `pip install {name}`.")
    with _TURN, patch.dict(os.environ, NO_TELEMETRY):
        return import_module(name)
