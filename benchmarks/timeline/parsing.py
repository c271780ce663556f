"""Turn the lines of one marked step into entries."""

from __future__ import annotations

import dataclasses
import functools
import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tests.vgpu.recording import Line

from .entries import MAIN, Effort, Entry, Step, Stream
from .kernels import work_of
from .scopes import MODEL, Scope
from .steps import NEXT_NODE, thread_names

# Nodes whose outputs are on the CPU, which autograd runs on the thread that called backward. A line does not show that.
_ON_THE_CPU = ("_StartBackward",)


@dataclasses.dataclass
class _Thread:
    """Where a thread is, as its lines are read."""

    name: str
    scope: Scope = MODEL
    in_cpp_node: bool = False
    replaying: bool = False
    taped: int | None = None  # while it leads: its calls since it last told the followers
    batches: int = 0  # of the tape, that it has told of or taken up

    @property
    def in_python(self) -> bool:
        return self.scope.owner == "python" or not (self.scope.owner or self.in_cpp_node)

    def entry(self, line: Line, kind: Any, **fields: Any) -> Entry:
        stream = Stream(line.device, line.stream)
        return Entry(kind, self.name, stream, self.scope.tag, self.in_python, self.replaying, **fields)


def parse(lines: Sequence[Line], earlier_events: Mapping[int, tuple[int, int]]) -> Step:
    """Backward must have run on the main thread. Its nodes are given to the threads that real GPUs would have."""
    threads = {number: _Thread(name) for number, name in thread_names(lines).items()}
    if unmarked := {line.thread for line in lines} - {line.thread for line in lines if line.kind == "scope"}:
        raise RuntimeError(f"{threads[min(unmarked)].name} ran on a thread that is older than the Marker.")
    step: Step = []
    ranks: list[Stream] = []
    for at, line in enumerate(lines):
        thread = threads[line.thread]
        new = functools.partial(thread.entry, line)
        if (thread.in_python or thread.scope.owner) and line.spent and not thread.replaying:
            step.append(new("host", effort=Effort(measured=line.spent)))
        match line.kind, *line.fields:
            case "scope", tag, owner:
                if owner == "native":
                    step.append(new("host", effort=Effort(native_calls=1)))
                thread.scope = Scope(tag, owner)
            case "call", _, _ if thread.replaying:
                pass  # a virtual GPU replays by calling CPU kernels
            case "call", name, _ if name.startswith(NEXT_NODE):
                node = next((x for x in map(lines.__getitem__, range(at, len(lines))) if x.kind == "node"), line)
                # The name of a C++ node has a number or a namespace.
                thread.in_cpp_node = not name.endswith("Backward")
                thread.name = MAIN if name.endswith(_ON_THE_CPU) else f"autograd {node.device}"
            case "call", "dpfast_tape::announce", _:
                thread.batches += 1
                step.append(new("signal", event=-thread.batches, effort=Effort(taped=thread.taped or 0, wakes=1)))
                thread.taped = 0
            case "call", "dpfast_tape::resume", _:
                thread.batches += 1
                step.append(new("await", event=-thread.batches))
            case "call", name, _ if name.startswith("dpfast_tape::"):  # its time is measured, as a native call's
                thread.taped = 0 if name.endswith("lead") else thread.taped
            case "call", name, nbytes:
                is_op = name.startswith("aten::")
                thread.taped = None if thread.taped is None else thread.taped + is_op
                step.append(new("host", effort=Effort(calls=is_op, functions=not is_op, copied_bytes=int(nbytes))))
            case "node", _, _:
                step.append(new("host", effort=Effort(nodes=1, functions=not thread.in_cpp_node)))
            case "kernel", name, read, written, tensors, details:
                name = re.sub(r".*\d(\w+)TableE$", r"dpfast \1", name)  # a C++ type's name
                work = work_of(name, int(read), int(written), json.loads(details))
                step.append(new("kernel", name=name, work=work, count=int(tensors)))
            case "copy", source, target, nbytes, pageable, _:
                ends = {"source": int(source), "target": int(target), "pageable": pageable == "1"}
                step.append(new("copy", nbytes=int(nbytes), **ends))
            case "nccl", count, nbytes:
                ranks.append(Stream(line.device, line.stream))
                if len(ranks) == int(count):
                    step += _collective(new("ring", nbytes=int(nbytes)), ranks, first_event=-at * 16)
                    ranks = []
            case "record" | "wait" | "sync", number:
                event, lag = earlier_events.get(int(number), (int(number), 0))
                step.append(new(line.kind, event=event, lag=lag))
            case "replay", nodes:
                step.append(new("replay", count=int(nodes)))
                thread.replaying = True
            case ("replayed",):
                thread.replaying = False
            case "grad", nbytes:
                step.append(new("grad", nbytes=int(nbytes)))
            case "signal" | "await", number:
                step.append(new(line.kind, event=int(number)))
            case ("fork",):
                step.append(new("fork"))
            case ("join",):
                thread.name, thread.in_cpp_node = MAIN, False
                step.append(new("join"))
            case ("begin" | "end",):
                pass
            case _:
                raise ValueError(f"The simulator knows no line like {line}.")
    return _merged(step)


def _collective(ring: Entry, ranks: list[Stream], first_event: int) -> Step:
    """It starts when every rank's stream has reached it, and holds them all until it ends."""
    ring = dataclasses.replace(ring, stream=ranks[0])
    like = functools.partial(dataclasses.replace, ring, nbytes=0, free=True)
    before, after = [], [like(kind="record", event=first_event)]
    for number, stream in enumerate(ranks[1:], 1):
        before.append(like(kind="record", stream=stream, event=first_event - number, free=False))
        before.append(like(kind="wait", event=first_event - number))
        after.append(like(kind="wait", stream=stream, event=first_event))
    return [*before, ring, *after]


def _merged(step: Step) -> Step:
    """Fold each "host" entry into its thread's next entry, where the two have the same tag and language."""
    result: Step = []
    pending: dict[str, Entry] = {}
    for entry in step:
        if entry.kind == "join":
            result += [pending.pop(name) for name in sorted(pending)]
        if (before := pending.pop(entry.thread, None)) is not None:
            if (before.tag, before.python) == (entry.tag, entry.python):
                entry.effort = Effort._make(map(operator.add, before.effort, entry.effort))
            else:
                result.append(before)
        if entry.kind == "host":
            pending[entry.thread] = entry
        else:
            result.append(entry)
    return result + list(pending.values())
