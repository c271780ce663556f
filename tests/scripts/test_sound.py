"""No false alarm: `check --allow batchnorm` passes the sound models, also under TF32."""

import pytest

from tests.libraries.test_sound_models import MODELS
from tests.scripts.conftest import graded

pytestmark = pytest.mark.long

SCRIPT = """
import torch
from torch import nn
from tests.libraries.test_sound_models import MODELS
from tests.wrapper.oracle import HOME
from tests.wrapper.test_rounding import convolutions, images

deep = [lambda: convolutions(), lambda: convolutions(lambda: nn.BatchNorm2d(8))]
for make, batch in [*MODELS.values(), *((make, lambda rows: {"input": images(rows)}) for make in deep)]:
    module = make().to(HOME).train()
    if hasattr(getattr(module, "config", None), "use_cache"):
        module.config.use_cache = False  # nn.DataParallel cannot gather a cache
    output = nn.DataParallel(module, range(4))(**{name: value.to(HOME) for name, value in batch(8).items()})
    if getattr(output, "loss", None) is not None:
        output.loss.mean().backward()
"""


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated", "ignore:enable_nested_tensor")
def test_every_sound_model_passes(command, script):
    result = command("check", "--allow", "batchnorm", script(SCRIPT))
    assert (result.status, len(graded(result.err))) == (0, len(MODELS) + 2), result.err
