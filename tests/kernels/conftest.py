import os

import pytest

from dpfast import kernels
from tests import machine


def _backends():
    if os.environ.get("DPFAST_BACKEND"):  # how the interpreted and the sanitized runs pick theirs
        return [os.environ["DPFAST_BACKEND"]]
    return {"real": ["cuda", "triton", "torch"], "virtual": ["cuda", "torch"], "cpu": ["torch"]}[machine.KIND]


@pytest.fixture(params=_backends())
def device(request):
    """A device other than the current one, where there is one, with each backend in use in turn."""
    selection = kernels.use(request.param)
    try:
        selection.__enter__()
    except RuntimeError as error:
        if machine.KIND != "real" or machine.IN_CI or "self-check failed" in str(error):
            raise
        pytest.skip(str(error))
    yield machine.lanes(2)[1]
    selection.__exit__(None, None, None)
