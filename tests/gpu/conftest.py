"""These tests share a stand-in card with each other, and their pictures with the GPU check."""

import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path += [str(HERE), str(HERE.parents[1] / "scripts")]
