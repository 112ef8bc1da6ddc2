"""Fixtures for every test."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
import torch

PHOTOS = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel", "rocket")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory: pytest.TempPathFactory) -> Iterator[None]:
    """Keep the tests out of the user's feature cache, but let other libraries keep using theirs."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        for name, folder in {"HF_HOME": "huggingface", "MPLCONFIGDIR": "matplotlib"}.items():
            patch.setenv(name, os.environ.get(name, str(usual / folder)))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request: pytest.FixtureRequest) -> torch.device:
    """The CPU, and the first GPU where there is one."""
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """Real data sets kept beside the checkout. They may not be shipped, so tests on them are optional."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"no data sets in {folder}")
    return folder


@pytest.fixture(scope="session")
def photos() -> dict[str, np.ndarray]:
    """The photos that scikit-image ships, by name: [H, W, 3] or [H, W] uint8. Copy one before changing it."""
    from skimage import data

    return {name: getattr(data, name)() for name in PHOTOS}
