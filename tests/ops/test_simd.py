"""The kernels again, compiled for a processor that has no AVX-512."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

HASWELL = ("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
HASWELL += ("64bit", "cmov", "cx8", "cx16", "fxsr", "lzcnt", "mmx", "movbe", "popcnt", "xsave")
KERNELS = ("top2", "sums", "postings", "descriptors", "scale_space", "keypoints", "patches")


def test_without_avx512(request, tmp_path):
    host = binding.get_host_cpu_features()
    if not host.get("avx512f"):
        pytest.skip("the other tests already run without AVX-512 on this processor")
    cache = getattr(request.config, "cache", None)  # pytest's own, so that only the first run compiles
    folder = cache.mkdir("numba-haswell") if cache else tmp_path
    settings = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": ",".join(("+" if name in HASWELL else "-") + name for name in sorted(host)),
        "NUMBA_CACHE_DIR": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
    }
    files = [Path(__file__).with_name(f"test_{name}.py") for name in KERNELS]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "auto", *files]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert any(b"haswell" in index.read_bytes() for index in folder.rglob("*.nbi"))
