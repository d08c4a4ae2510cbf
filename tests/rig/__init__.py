"""Real programs for tests and benchmarks. What is missing is installed into `.tools`."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("TEST_TOOLS_DIR", ROOT / ".tools"))
DATA = ROOT / "tests" / "data"
