from tests import machine, vgpu  # isort: skip - installs the virtual GPUs, which must come before torch

import contextlib
import gc
import importlib.util
import itertools
import os
import random
import re
import signal

import hypothesis
import pytest
import torch
from hypothesis.internal.conjecture import providers

from dpfast import kernels, links
from dpfast.follow import binary
from dpfast.lanes import FREE_THREADED

# Without the optional libraries, as on free-threaded Python, what imports one is skipped.
HAS_LIBRARIES = importlib.util.find_spec("transformers") is not None

# A shell starts a background job with SIGINT ignored, which Python keeps and child processes inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
if machine.IN_CI and HAS_LIBRARIES:  # the test extra has every library, so a skip would hide a broken install
    pytest.importorskip = lambda name, *_, **__: importlib.import_module(name)

torch.set_num_threads(1)
# For the workers, and the processes that tests start: sets keep their order, and sums do not depend on the cores.
os.environ.setdefault("PYTHONHASHSEED", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")
hypothesis.settings.register_profile(
    "dpfast",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow, hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("dpfast")
# It also draws the constants of whichever of our modules are loaded, so the examples would vary with the tests before.
providers.is_local_module_file = lambda _: False


def seed():
    random.seed(0)
    torch.manual_seed(0)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("numpy.random").seed(0)


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::dpfast.errors.DpfastWarning")


def pytest_report_header():
    return f"dpfast: {machine.KIND} machine, {torch.cuda.device_count()} GPUs, backend {kernels.describe()}"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    seed()  # for what a module draws as it is imported
    report = yield
    missing = report.failed and re.search(r"No module named '(\w+)'", str(report.longrepr))
    if missing and not HAS_LIBRARIES:
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if HAS_LIBRARIES or error.name not in ("torchvision", "transformers"):
            raise
        pytest.skip(f"needs {error.name}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Give each test its worker beforehand, so that a failure which depends on earlier tests repeats.

    The quick ones are dealt in turn. Then the first worker takes the long ones, and the second the other slow ones.
    """
    workers = itertools.cycle(range(getattr(config, "workerinput", {}).get("workercount", 1)))
    for item in items:
        if is_long := item.get_closest_marker("long"):
            item.add_marker(pytest.mark.slow)
        worker = 0 if is_long else 1 if item.get_closest_marker("slow") else next(workers)
        item.add_marker(pytest.mark.xdist_group(str(worker)))
    items.sort(key=lambda item: bool(item.get_closest_marker("slow")))


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # or each full collection walks every library, which takes an eighth of the run
    # From here on it runs between tests, and where one asks. At any other moment it would free earlier tests' memory
    # and run their finalizers amid a count of bytes, calls or waits, and could swallow a test's Ctrl-C.
    gc.set_threshold(1 << 30)


def pytest_sessionstart():
    kernels.backend()  # the self-check syncs once, which no test should count
    if machine.KIND != "cpu":  # or the tests would get followers at some moment
        lack = binary.lack(wait=True)
        assert lack is None or not machine.IN_CI, lack


def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":  # whichever test is the first to need it
        seed()


def pytest_runtest_setup(item):
    if item.get_closest_marker("virtual") and machine.KIND != "virtual":
        pytest.skip("needs virtual GPUs")
    if item.get_closest_marker("cuda") and machine.KIND == "cpu":
        pytest.skip("needs real or virtual GPUs")


@pytest.fixture(autouse=True, scope="module" if FREE_THREADED else "function")  # there, each collection is a full one
def _collected():
    gc.collect(1)


@pytest.fixture(autouse=True)
def _seeded_and_free_of_races(request):
    seed()
    if machine.KIND != "virtual":
        yield
        return
    # Probes run once a process. Inside a test they would add to its counts, and in dry mode fail for all later tests.
    for link in itertools.permutations(machine.lanes(4), 2):
        links.probe(*link)
        links.Route().can_read(*link)
    exempt = {rule for mark in request.node.iter_markers("without_rules") for rule in mark.args or vgpu.RULES}
    try:
        if rules := set(vgpu.RULES) ^ exempt:  # a misspelt name stays in, and is refused
            vgpu.enforce(*rules)
        with vgpu.trace() as trace:
            yield
    finally:
        vgpu.reset()
    assert not trace.races, "\n".join(["the race checker found:", *trace.races])


@pytest.fixture(autouse=True)
def _leaves_gradients_on():
    """Or else the later tests would compare no gradients, and pass."""
    yield
    was_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert was_on
    assert not torch.is_inference_mode_enabled()


@pytest.fixture
def python_lanes(monkeypatch):
    """For tests of what a replica does, and for counts that the followers' one trial would add a wait to."""
    monkeypatch.setenv("DPFAST_FOLLOW", "0")


@pytest.fixture(params=["cuda", "torch"])
def backend(request):
    """Run a test on the CUDA kernels and on the fallback."""
    if request.param == "cuda" and kernels.backend() != "cuda" and machine.KIND != "virtual" and not machine.IN_CI:
        pytest.skip(f"the backend is {kernels.describe()}")
    with kernels.use(request.param):
        yield request.param
