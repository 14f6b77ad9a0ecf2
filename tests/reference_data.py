"""The reference data (specification cases, replay vectors, the model zoo) that CI has beside us."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("IRC_SHARED", ROOT.parent / "shared"))

needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="the reference data is absent; IRC_SHARED names its folder"
)
