"""What could be better, judged from a run's typical calls."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence

from .. import kernels
from ..findings import Finding
from ..follow import binary
from ..options import Options
from ..plan import Plan
from ..thresholds import MIB
from .diagnosis import optimizer_bytes
from .history import Figures, History

_WARM_FROM = 3  # calls; the median of fewer may be the first, which loads kernels and fills caches


def advise(history: History, peaks: Sequence[int], route: str, backend: str) -> Iterator[Finding]:
    options, (kind, calls) = history.options, history.typical()
    plan = calls[-1].plan
    if "idle" not in history.findings:
        yield from _idle_lanes(plan, options)
    if len(calls) >= _WARM_FROM and 2 * sum(history.ran_once.values()) < history.calls:  # or there are no lanes to time
        yield from _waiting(calls, options)
    yield from _pile_up(peaks, calls[-1].gathered_bytes, history)
    smallest = min(shard.size for shard in plan.shards)
    pools = options.sync_batchnorm or "forward" in options.whole_batch
    if kind.normalises and not pools and len(plan.shards) > 1 and smallest < 8:
        conflict = next((f" in place of {name}" for name in ("micro_batch", "graphs") if getattr(options, name)), "")
        yield Finding(
            f"BatchNorm takes its statistics from as few as {smallest} of the {plan.rows} rows.",
            f"Pass sync_batchnorm=True{conflict} to use all.",
        )
    if route in ("host", "mixed") and options.peer_access:
        yield Finding(
            "Some GPUs have no working peer access, so data crosses PCIe twice.",
            "python -m dpfast doctor shows each link.",
        )
    if binary.has_failed() and (lack := binary.lack()) in history.not_followed:
        yield Finding(f"Every lane runs the model's Python, since there are no followers: {lack}.", binary.ADVICE)
    if backend == "torch" and len({lane.device for lane in plan.lanes}) > 1:
        yield Finding(
            f"The fused kernels are not in use: {kernels.describe()}",
            "Install with nvcc on the PATH, or install Triton.",
        )


def _idle_lanes(plan: Plan, options: Options) -> Iterator[Finding]:
    chunked = options.balance == "chunk"
    wanted = [lane for lane, share in enumerate(plan.shares) if share or chunked]
    idle = [str(options.devices[lane]) for lane in wanted if not plan.sizes[lane]]
    if not plan.rows or not idle:
        return
    seen = (
        f"{', '.join(idle)} {'is' if len(idle) == 1 else 'are'} idle: {plan.rows} rows are cut as {list(plan.sizes)}."
    )
    if plan.rows < len(wanted):
        yield Finding(seen, "Use a larger batch. If the batch is on another axis, set dim.")
    else:
        yield Finding(seen, 'balance="even" uses every device.' if chunked else "A larger batch gives them rows.")


def _waiting(calls: Sequence[Figures], options: Options) -> Iterator[Finding]:
    """Lanes that wait for a slower one, or for Python."""
    lanes = list(zip(*(call.watches for call in calls), strict=False))
    times = [statistics.median_low(watch.seconds() for watch in lane) for lane in lanes]
    rows, devices = [lane[0].lane.size for lane in lanes], {lane[0].lane.device for lane in lanes}
    slowest, quickest = times.index(max(times)), times.index(min(times))
    is_own = len(devices) == len(lanes) or options.home.type == "cpu"  # lanes that share a GPU wait for each other
    if max(times) > 1.5 * min(times) and max(times) > 0.005 and options.balance != "speed" and is_own:
        is_cut = options.balance == "chunk" and rows[slowest] > rows[quickest] + 1
        yield Finding(
            f"{lanes[slowest][0].lane.device} takes {max(times) / max(min(times), 1e-9):.1f} times as long as the "
            "quickest lane.",
            'It has more rows: pass balance="even".'
            if is_cut
            else 'If the cards differ, pass balance="speed". If the samples do, give cost a function.',
        )
    host = max(statistics.median_low(watch.host_seconds for watch in lane) for lane in lanes)
    replayable = not (options.graphs or options.micro_batch or options.sync_batchnorm or options.whole_batch)
    if options.home.type == "cuda" and replayable and max(times) > 0.002 and host > 0.9 * max(times):
        yield Finding(
            "The GPUs finish forward as soon as Python has issued it, so they wait for the host.",
            "Use a larger batch, or graphs=True.",
        )


def _pile_up(peaks: Sequence[int], gathered_bytes: int, history: History) -> Iterator[Finding]:
    """Names only the causes that are large enough to matter."""
    options = history.options
    others = [peak for peak, device in zip(peaks, options.devices, strict=True) if device != options.home]
    if not others or peaks[0] <= 1.5 * max(others) + 8 * MIB:
        return
    fixes, state = [], optimizer_bytes(options.home)
    if options.output_device == options.home and "join" in history.findings:
        fixes.append("Outputs are joined there: another finding names the op that needs them whole.")
    if options.output_device == options.home and gathered_bytes >= 4 * MIB and options.outputs != "sharded":
        fixes.append(f'{gathered_bytes / MIB:.0f} MiB of outputs are gathered there: pass outputs="sharded".')
    if 4 * state >= peaks[0] - max(others):
        fixes.append(
            f"The optimizer keeps {state / MIB:.0f} MiB of state there: "
            "give dpfast run --option shard_optimizer=True, or use dpfast.ShardedOptimizer."
        )
    yield Finding(
        f"{options.home} peaks at {peaks[0] / MIB:.0f} MiB, the others at {max(others) / MIB:.0f} or less.",
        " ".join(fixes) or 'The cause is not known. balance="memory" gives a fuller GPU fewer rows.',
    )
