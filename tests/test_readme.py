import re
import subprocess
import sys
from pathlib import Path

from PIL import Image

README = Path(__file__).parents[1] / "README.md"


def test_the_python_example_runs_and_finds_the_original(tmp_path, photos):
    (tmp_path / "photos").mkdir()
    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        Image.fromarray(photos[name]).save(tmp_path / "photos" / f"{name}.jpg")
    Image.fromarray(photos["astronaut"][40:440, 60:480]).save(tmp_path / "query.jpg")
    example = re.search(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
    assert example, "the README has no Python example"
    done = subprocess.run([sys.executable, "-c", example[1]], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "astronaut.jpg" in done.stdout
