from pathlib import Path

import pytest
from kernel_checks import run_interpreted


def test_kernels_match_their_definitions_in_tritons_interpreter():
    pytest.importorskip("triton")
    result = run_interpreted(*Path(__file__).parent.glob("test_*kernel*.py"))
    assert result.returncode == 0, result.stdout + result.stderr
