"""A fixture that runs a test once on the fused kernels and once on the torch forms."""

import pytest

from tensorret.ops.backend import BACKENDS, use_backend


@pytest.fixture(params=BACKENDS)
def backend(request):
    with use_backend(request.param):
        yield request.param
