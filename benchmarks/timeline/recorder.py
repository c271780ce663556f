"""Record a contestant's step. Virtual GPUs must be installed before this is imported."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable
from unittest import mock

import torch
from torch.utils._python_dispatch import BaseTorchDispatchMode

import dpfast
from dpfast import kernels
from dpfast.follow import binary
from tests import vgpu
from tests.vgpu import recording

from ..harness import peers, probes
from . import parsing, steps, yardstick
from .entries import Recording, Step
from .scopes import Marker
from .workloads import WARM_UP, Workload

TIMED_STEPS = 3


def record(
    workload: Workload, contestant: str, devices: int, loop: str = "ahead", dry_bytes: int = vgpu.MIB
) -> Recording:
    """Ops that have an operand of `dry_bytes` or more are not computed. With 0, all are."""
    lack = binary.lack(wait=True) if contestant not in ("one", "dp") else None
    gpus = range(1 if contestant == "one" else devices)
    with contextlib.ExitStack() as stack:
        # This runs the backend's self-check now, which would fail in dry mode.
        stack.enter_context(kernels.use("torch" if contestant == "no_extension" else "cuda"))
        stack.enter_context(mock.patch.dict(os.environ, {"DPFAST_FOLLOW": "0"} if contestant == "no_extension" else {}))
        stack.enter_context(recording.dry(dry_bytes))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always", dpfast.DpfastWarning)
        stack.enter_context(probes.new_threads())
        vgpu.set_host_ahead()  # so a wait that depends on a query is recorded, and the replay decides if it blocks
        stack.callback(vgpu.set_host_ahead, False)
        marker = Marker()
        model, optimizer = workload.prepare(contestant, list(gpus))
        if contestant == "one":
            for weight in optimizer.param_groups[0]["params"]:
                weight.register_post_accumulate_grad_hook(lambda weight: recording.note("grad", weight.nbytes))
        step = workload.stepper(model, optimizer, len(gpus), loop)
        pinned = vgpu.pinned_bytes()
        with vgpu.trace() as trace:
            entries = steady_step(step, marker, WARM_UP, TIMED_STEPS)
        pinned = vgpu.pinned_bytes() - pinned
        detours = peers.detours(model, workload.runs_once)
    if workload.runs_once and isinstance(model, dpfast.FastDataParallel) and not sees_dispatch():
        detours.append(f"torch {torch.__version__} hides the cost of running once, so this time is too short")
    detours += [f"there were no followers, since {lack}"] if lack else []
    heard = [str(warning.message) for warning in caught if issubclass(warning.category, dpfast.DpfastWarning)]
    return Recording(entries, trace.peak_bytes[: len(gpus)], pinned, heard + detours)


def steady_step(step: Callable[[], object], marker: Marker, warm_up: int, timed: int) -> Step:
    """Backward runs on one thread, so that the order of the recording does not depend on a race."""
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(warm_up):
            step()
        with yardstick.no_collector():  # which would also go through the lines again and again
            with recording.record() as lines, yardstick.sampling(functools.partial(recording.note, "slowness")):
                for number in range(1 + timed):
                    recording.note("begin")
                    with contextlib.nullcontext() if number else marker.marking():
                        step()
                    recording.note("end")
            taken = steps.split(steps.at_reference_speed(lines))
            return parsing.parse(steps.retimed(taken[0], taken[1:]), steps.earlier_events(taken))


def sees_dispatch() -> bool:
    """Whether a recording has the calls and the time of a `__torch_dispatch__`. On torch 2.8 it has not."""
    with BaseTorchDispatchMode(), recording.record() as lines:
        torch.empty(0)
    return sum(line.kind == "call" for line in lines) > 1
