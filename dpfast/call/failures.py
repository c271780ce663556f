"""What follows when a call fails or falls short: the note on its error, a finding, and putting things right."""

from __future__ import annotations

import contextlib
import os
import re
import traceback
from collections.abc import Iterator, Sequence

import torch

from .. import _torch
from ..errors import annotate, free_frames
from ..findings import FindingLog
from ..inputs import Arguments, Delivery
from ..lanes import Failure, Modes
from ..links import streams
from ..options import Options
from ..plan import Plan
from ..replicas import ModuleSnapshot
from ..replicas.bindings import suspects
from ..tree import DEFAULT
from ..watch.stop import is_users
from .balance import Balance
from .diagnosis import diagnose, full_device, is_out_of_memory


def explain_failure(
    failure: Failure, snapshot: ModuleSnapshot, arguments: Arguments, plan: Plan, options: Options
) -> None:
    lane, error = failure
    text = str(error)
    notes = [f"Raised in lane {lane.index} on {lane.device}, which has {lane.size} of the batch's {plan.rows} rows."]
    if "more than 1 value per channel" in text and plan.rows > 1:
        notes.append(
            "The split is the cause: BatchNorm sees only its own shard. Pass sync_batchnorm=True for statistics over "
            "the whole batch, or give each shard two rows or more."
        )
    elif "CPU int64 tensor" in text:
        lengths = [
            leaf.path
            for leaf in arguments.of(Delivery.CUT)
            if leaf.value.ndim == 1 and not leaf.value.is_floating_point()
        ]
        entry = lengths[0].entry("host") if lengths else 'in_dims={"lengths": "host"}'
        notes.append(f"Arguments are moved to each lane's device. To cut one and leave it on the CPU, pass {entry}.")
    elif re.search(r"same device|different (devices|from other tensors)|is on cuda|should be the same", text):
        known = {*snapshot.ids, *map(id, snapshot.tensors)}
        names = [
            snapshot.attribute(i, name) for i, state in enumerate(snapshot.states) for name in suspects(state, known)
        ]
        notes.append(
            "The likely cause is a tensor or module that all lanes share: one kept in a global, or stored on a helper "
            f"object by a hook or by forward{', such as ' + ', '.join(names[:5]) if names else ''}. Register it on the "
            "module, pass it as an argument, or key it by dpfast.current_lane().index."
        )
    elif isinstance(error, (RuntimeError, IndexError, ValueError)) and re.search(r"size|shape|dimension", text):
        cut = [leaf for leaf in arguments.of(Delivery.CUT, Delivery.CHUNK) if leaf.in_dim is DEFAULT]
        if cut and len(plan.shards) > 1:
            notes.append(
                f"{', '.join(str(leaf.path) for leaf in cut[:6])}: cut on axis {options.dim}. If the batch is on "
                "another axis, or an argument is no batch, set dim or in_dims."
            )
    annotate(error, " ".join(notes))


def note_idle_lanes(
    plan: Plan, options: Options, shares: Sequence[float] | None, findings: FindingLog, first_call: bool
) -> None:
    wanted = [i for i in range(len(options.devices)) if shares is None or shares[i]]
    idle = [str(options.devices[i]) for i in wanted if not plan.sizes[i]]
    # Later on, a small batch is most likely the last of an epoch, and no news.
    if first_call and idle and 0 < plan.rows < len(wanted):
        seen = (
            f"{', '.join(idle)} {'is' if len(idle) == 1 else 'are'} idle: "
            f"the batch has {plan.rows} on axis {options.dim}, fewer rows than the {len(wanted)} devices."
        )
        fix = "Use a larger batch, with micro_batch if it does not fit. If the batch is on another axis, set dim."
        findings.warn("idle", seen, fix, shared=True)
    else:
        findings.forget("idle")


def note_turns(snapshot: ModuleSnapshot, modes: Modes, plan: Plan, findings: FindingLog) -> None:
    causes = {
        "the module has forward hooks": snapshot.has_forward_hooks,
        "the module is compiled": snapshot.compiled,
        "a torch mode or saved-tensor hooks are active": modes.observed,
    }
    cause = next((cause for cause, holds in causes.items() if holds), None)
    if cause is None or len({lane.device for lane in plan.lanes}) < 2:
        findings.forget("in turn")
    else:
        fix = "Their GPU work overlaps only if forward never waits for a GPU, as .item() and boolean masks do."
        findings.note("in turn", f"The lanes take turns on the host, because {cause}.", fix)


def note_options_dropped(options: Options, snapshot: ModuleSnapshot, reason: str, findings: FindingLog) -> None:
    """For a call that has run once."""
    asked = {"micro_batch": options.micro_batch, "graphs": options.graphs, "torch.compile": snapshot.compiled}
    if names := [name for name, is_asked in asked.items() if is_asked]:
        seen = f"A call did without {{names}}, since it had to run once: {reason}."
        findings.note("options dropped", seen, "Move that step out of the wrapped module to get it back.", names=names)


def line_of(error: BaseException) -> str:
    """Words such as " at model.py:12", for the innermost line of the user's that an error came through."""
    steps = [step for step in traceback.walk_tb(error.__traceback__) if is_users(step[0])]
    return f" at {os.path.basename(steps[-1][0].f_code.co_filename)}:{steps[-1][1]}" if steps else ""


@contextlib.contextmanager
def recovering(options: Options, balance: Balance, *pipelines: object) -> Iterator[None]:
    own, grad = streams.current(options.devices), torch.is_grad_enabled()
    device = _torch.current_device() if options.home.type == "cuda" else None
    try:
        yield
    except KeyboardInterrupt as error:
        free_frames(error)  # they may hold a mode that was never left, which restores the grad mode as it is freed
        torch.set_grad_enabled(grad)
        if device is not None:
            streams.recover(own, device)
        raise
    except Exception as error:
        if is_out_of_memory(error):
            balance.ran_out(full_device(error))
            diagnose(error, pipelines)
        free_frames(error)
        raise
