"""The search for options that close a gap. Nothing is offered that has not been run, and found to."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .. import _torch, tree
from ..findings import listing
from ..inputs import Delivery, Leaf
from ..tree import DEFAULT, Path
from .culprit import Locator
from .joins import joining_options, output_joins
from .outcome import Outcome, owner_of
from .trial import Trial

Changes = dict[str, Any]
_SYNCED = {"sync_batchnorm": True, "micro_batch": None}
_ALL_OF_IT = "No smaller part was enough, so nothing runs in parallel until that step is a method or a submodule."
_MAX_ROUNDS, _MAX_TENSORS, _MAX_METHODS = 12, 16, 12


class Remedy(NamedTuple):
    """Options that give one device's results, and the cause in words, unless they speak for themselves."""

    changes: Changes
    cause: str = ""


def find_remedy(trial: Trial, outcome: Outcome, locator: Locator) -> Remedy | None:
    """First other joins, then other cuts, and last `whole_batch`, which would also hide a wrong cut."""
    synced = _SYNCED if trial.has_batchnorm and not trial.options.sync_batchnorm else {}
    for changes in ({}, synced) if synced else ({},):
        if (found := _joined(trial, changes)) is not None:
            return Remedy(found)
    kinds = {fault.kind for fault in trial.faults(outcome)}
    if kinds != {"state"} and (rehearsal := _rehearsal(trial)):
        for changes, cause in _cuts(trial):
            found = _joined(rehearsal, changes | synced)
            if found is not None and (rehearsal is trial or _works(trial, found)):
                unsynced = {name: value for name, value in found.items() if name not in synced}
                return Remedy(unsynced if synced and _works(trial, unsynced) else found, cause)
    return _whole_batch(trial, locator, "state" in kinds)


def _works(trial: Trial, changes: Changes) -> bool:
    outcome = trial.run(changes)
    return outcome.was_split and not trial.faults(outcome)


def _joined(trial: Trial, changes: Changes) -> Changes | None:
    """`changes`, with the way to join that the shards' own outputs call for, if that closes the gap."""
    outcome = trial.run(changes, "root")
    visits = outcome.trace.calls("")  # none of a method that is not forward, or of TorchScript
    found = output_joins(trial.bare_calls[0], visits[0], trial.tolerance) if visits and trial.bare_calls else []
    # If each lane returns all of the result, a cut has left the batch whole, and that is no remedy.
    if found and changes.keys() & {"dim", "in_dims"} and all(None in join.ways for join in found):
        return None
    is_enough = changes and outcome.was_split and not trial.faults(outcome)
    if found and all(join.ways for join in found) and ("dim" in changes or not is_enough):
        joining = joining_options(found, dataclasses.replace(trial.options, **changes))
        if joining and _works(trial, changes | joining):
            return changes | joining
    return changes if is_enough and _works(trial, changes) else None  # the trace made the lanes take turns


def _rehearsal(trial: Trial) -> Trial | None:
    """Where wrong cuts may be tried. On a GPU an index out of range is fatal, so there only without integers."""
    tensors = [leaf.value for leaf in trial.arguments.leaves if isinstance(leaf.value, Tensor)]
    has_indices = not all(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)
    return trial.on_cpu or (None if has_indices else trial)


def _cuts(trial: Trial) -> Iterator[tuple[Changes, str]]:
    options, arguments = trial.options, trial.arguments
    named = {path.keys[0]: trial.signature.rule(options.in_dims, path.text, i if i < len(trial.call.args) else None)
             for i, (path, _) in enumerate(arguments.opened)}  # fmt: skip
    given = {key: rule for key, rule in named.items() if rule is not DEFAULT}

    def in_dims(paths: list[Path], rule: Any) -> Changes:
        return {"in_dims": tree.combined(((path, rule) for path in paths), given)}

    tensors = [own for own in arguments.of(Delivery.WHOLE) if own.rule is DEFAULT and getattr(own.value, "ndim", 0) > 0]
    lists = [path for path, value in arguments.opened if isinstance(getattr(value, "source", None), list)]
    uncut = [path for path, value in arguments.passed if isinstance(value, list) or tree.is_array(value)]
    groups = [[*lists, *(path for path in uncut if path not in lists)], lists, uncut, *([path] for path in uncut)]
    for paths in dict.fromkeys(tuple(group) for group in groups if group):
        yield in_dims(list(paths), "items"), f"There is one entry a sample in {listing(paths)}."
    by_argument = [[path] for path, value in arguments.opened if type(value) is tree.Node]
    sizes: dict[int, list[Path]] = {}
    for leaf in tensors:
        sizes.setdefault(leaf.value.shape[min(options.dim, leaf.value.ndim - 1)], []).append(leaf.path)
    odd = [path for paths in list(sizes.values())[1:] for path in paths]
    singles = [[leaf.path] for leaf in reversed(tensors[:_MAX_TENSORS])]
    for paths in dict.fromkeys(tuple(group) for group in (*by_argument, odd, *singles) if group):
        yield in_dims(list(paths), None), f"Every lane needs all of {listing(paths)}."
    for dim in range(min(3, max((leaf.value.ndim for leaf in tensors), default=0))):
        if dim != options.dim:
            yield {"dim": dim}, f"The batch is on axis {dim}."
    for leaf in tensors[:_MAX_TENSORS]:
        for axis in range(min(leaf.value.ndim, 3)):
            if axis != options.dim:
                yield in_dims([leaf.path], axis), f"{leaf.path} has its batch on axis {axis}."
        if leaf.value.ndim == 1 and not leaf.value.is_floating_point():
            yield in_dims([leaf.path], "host"), f"{leaf.path} must stay on the CPU."
    for dim, rows in enumerate(tensors[0].value.shape[:3] if len(tensors) > 1 else ()):
        if axes := _axes_of(tensors, dim, rows):
            changes = ({} if dim == options.dim else {"dim": dim}) | {"in_dims": tree.combined(axes.items(), given)}
            yield changes, f"The batch is on axis {dim} of {tensors[0].path}, but not of {listing(axes)}."


def _axes_of(tensors: list[Leaf], dim: int, rows: int) -> dict[Path, int | None]:
    """For those that do not have `rows` on `dim`: the first axis that has, or None."""
    shapes = {leaf.path: leaf.value.shape for leaf in tensors if leaf.value.shape[dim : dim + 1] != (rows,)}
    return {path: shape.index(rows) if rows in shape else None for path, shape in shapes.items()}


def _whole_batch(trial: Trial, locator: Locator, writes: bool) -> Remedy | None:
    """Name one culprit after another. One that does not help gives way to the module around it.

    All of forward is named only if it `writes` state, which nothing outside the wrapper can do in its place.
    """
    modules = dict(trial.module.named_modules())
    changes: Changes = {}
    parts: list[str] = []
    classes: list[type] = []

    def naming(*more: str) -> Changes:
        names = [name for name in parts if type(modules[name]) not in classes]
        return changes | {"whole_batch": (*trial.options.whole_batch, *classes, *names, *more), "micro_batch": None}

    for _ in range(_MAX_ROUNDS):
        name = locator.culprit(naming() if parts else changes)
        if name is not None and isinstance(modules[name], _torch.BatchNorm) and not changes:
            changes = dict(_SYNCED)
            continue
        if name is None or any(f"{name}.".startswith(f"{part}.") for part in parts) or type(modules[name]) in classes:
            if not parts:
                return None
            name, classes = owner_of(parts.pop()), []
        if not name or any(True for child in modules[name].children() for _ in child.parameters()):
            # A method is less to run on one device than the module and all its layers.
            for method in _methods(modules[name]):
                if (found := _joined(trial, naming(f"{name}.{method}".lstrip(".")))) is not None:
                    return Remedy(found)
        if not name:
            found = _joined(trial, naming("forward")) if writes else None
            return None if found is None else Remedy(found, _ALL_OF_IT)
        parts = [part for part in parts if not part.startswith(f"{name}.")]
        if any(type(modules[part]) is type(modules[name]) for part in parts):
            classes.append(type(modules[name]))
        parts.append(name)
        if (found := _joined(trial, naming())) is not None:
            return Remedy(found)
    return None


def _methods(module: nn.Module) -> list[str]:
    """Those of its own that its forward calls, the nearest last."""
    own = {
        name: inspect.unwrap(function)
        for name, function in inspect.getmembers(type(module), inspect.isfunction)
        if not hasattr(nn.Module, name) or name == "forward"
    }
    called = ["forward"]
    for name in called:
        code = getattr(own.get(name), "__code__", None)
        called += [word for word in (code.co_names if code else ()) if word in own and word not in called]
    return called[:0:-1][:_MAX_METHODS]
