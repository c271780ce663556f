"""The drop-in replacement for `nn.DataParallel`."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from . import _torch, devices, forks, once, watch
from .call.history import History
from .call.pipeline import RECURSION, Pipeline
from .devices import CPU, DeviceLike
from .findings import FindingLog
from .inputs import Arguments, signature_of, to_device
from .integrations import guard
from .links import Route
from .options import Options
from .report import Report, describe

T = TypeVar("T", bound=nn.Module)

TorchDataParallel = nn.DataParallel  # torch's own class, also after a program has pointed that name at ours
_STEPS = {name: getattr(TorchDataParallel, name) for name in ("scatter", "replicate", "parallel_apply", "gather")}
_METHOD_OPTIONS = ("dim", "in_dims", "out_dims", "pad_value", "outputs", "scalars", "cost")
_PREFIX = "module."
_starting = forks.lock()  # two threads may make the first call at once
_OWN = frozenset({"module", "dim", "device_ids", "output_device", "src_device_obj", "_options"})
_PASSING = ("_pipeline", "_findings", "_history", "_attributes", "_nested")  # not pickled

observers: list[Callable[..., None]] = []  # told of each call before it starts


class FastDataParallel(TorchDataParallel[T]):
    """Runs `module` on several devices at once, each with a part of the batch.

    The first four arguments are `nn.DataParallel`'s. `device_ids` may repeat a GPU, or be `["cpu", "cpu"]`.

    Args:
        balance: `"chunk"` (the sizes of `torch.chunk`), `"even"`, `"memory"`, `"speed"`, or one weight for each device.
        cost: Takes forward's arguments and returns a cost for each row. The cuts then balance cost, not rows.
        in_dims: A tuple by position or a dict by name. Each entry is an axis, None (whole to each lane), `"items"`
            (cut a list) or `"host"` (cut, and left on the CPU).
        out_dims: An axis, or the output's structure filled with axes, None (the first lane's value), `"items"` or
            `"sum"`.
        pad_value: Pads outputs whose other axes differ between lanes.
        outputs: `"gathered"` for plain tensors, `"sharded"` for `ShardedTensor`s, `"auto"` for those from 4 MiB.
        scalars: What becomes of 0-dim outputs: `"stack"`, `"row_mean"` (weighted by rows) or `"sum"`.
        micro_batch: The rows that a lane runs at once, or `"auto"` for all that fit. Backward then runs them again.
        sync_batchnorm: BatchNorm uses the statistics of the whole batch.
        graphs: Replay CUDA graphs (experimental).
        peer_access: False sends everything through host memory.
        whole_batch: True lets BatchNorm and losses see all rows too. Dotted names of submodules or methods, or module
            classes, do so for those alone.
        legacy: Do as `nn.DataParallel` does, right or wrong: replicas with no proof, one random stream for all lanes,
            and zeros for unused weights.
    """

    _pipeline: Pipeline | None
    _findings: FindingLog
    _history: History
    _attributes: Any  # `device_ids`, `output_device` and `dim`, as `_options` has them
    _nested: bool

    def __init__(
        self,
        module: T,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        *,
        balance: Literal["chunk", "even", "memory", "speed"] | Sequence[float] = "chunk",
        cost: Callable[..., Any] | None = None,
        in_dims: Any = None,
        out_dims: Any = None,
        pad_value: float | None = None,
        outputs: Literal["auto", "gathered", "sharded"] = "auto",
        scalars: Literal["stack", "row_mean", "sum"] = "stack",
        micro_batch: int | Literal["auto"] | None = None,
        sync_batchnorm: bool = False,
        graphs: bool = False,
        peer_access: bool = True,
        whole_batch: bool | Sequence[str | type[nn.Module]] | str | type[nn.Module] = (),
        legacy: bool = False,
    ) -> None:
        nn.Module.__init__(self)  # nn.DataParallel's own constructor knows no CPU lanes, and starts every GPU
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, not a {type(module).__name__}.")
        lanes, output = _placement(device_ids, output_device)
        self._options = Options(
            lanes, output, dim, balance, cost, in_dims, out_dims, pad_value, outputs, scalars,  # type: ignore[arg-type]
            micro_batch, sync_batchnorm, graphs, peer_access, whole_batch, legacy,  # type: ignore[arg-type]
        )  # fmt: skip
        signature_of(module, "forward").check(in_dims, "forward")
        once.find_parts(module, self._options.whole_batch)
        self.module = module
        self.dim = dim
        self.device_ids = [device if device == CPU else device.index for device in lanes]  # type: ignore[misc]
        self.output_device = -1 if output == CPU else output.index
        self.src_device_obj = lanes[0] if lanes else CPU
        self._start_afresh()
        if len(lanes) == 1:
            module.to(lanes[0])

    @_torch.never_compiled
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._replaced_steps():
            return super().forward(*args, **kwargs)
        return self._call("forward", {}, *args, **kwargs)

    def method(self, name: str, **options: Any) -> Callable[..., Any]:
        """Another method of the module, such as `generate`, run across the lanes like `forward`.

        It takes `dim`, `in_dims`, `out_dims`, `pad_value`, `outputs`, `scalars` and `cost`. The wrapper's own
        `in_dims`, `out_dims` and `cost` describe forward, so they do not carry over.
        """
        if not callable(getattr(self.module, name, None)):
            raise AttributeError(f"{type(self.module).__name__} has no method {name!r}.")
        if unknown := options.keys() - _METHOD_OPTIONS:
            raise TypeError(f"method() has no option {min(unknown)!r}. It takes {', '.join(_METHOD_OPTIONS)}.")
        if name != "forward":
            options = {"in_dims": None, "out_dims": None, "cost": None, **options}
        signature_of(self.module, name).check(dataclasses.replace(self._options, **options).in_dims, name)
        return _torch.never_compiled(functools.partial(self._call, name, options))

    def report(self) -> Report:
        """What the calls so far did on each lane, and what could be better. It waits for the devices."""
        self._current_options()
        return describe(self._history)

    def _call(self, method: str, changes: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        if (outer := once.running()) is self.module:
            raise RuntimeError(RECURSION)
        nested = self._nested or outer is not None  # the outer wrapper has cut the batch already
        if not nested:
            for observe in observers:
                observe(self, method, changes, args, kwargs)
        own = self._current_options()
        if self._nested and own.whole_batch:
            watch.require_whole_batch("a wrapper inside the module has whole_batch")
        if not own.devices and own.micro_batch and not nested:
            home = next(self.module.parameters(), torch.empty(0)).device
            own = dataclasses.replace(own, devices=(home,), output_device=home, balance="chunk")
        splits = len(own.devices) > 1 or own.micro_batch or (own.graphs and own.devices)
        if not splits or nested or _torch.is_recording() or not _torch.can_split():
            if own.devices and not nested:
                options = dataclasses.replace(own, **changes) if changes else own
                arguments = Arguments(args, kwargs, signature_of(self.module, method), options, cut=False)
                args, kwargs = to_device(arguments, own.home, Route(own.peer_access))  # type: ignore[assignment]
            function = self.module if method == "forward" else getattr(self.module, method)
            return _torch.call_as_caller_would(function, args, kwargs)
        with _starting:
            pipeline = self._pipeline
            if pipeline is None or pipeline.options != own:
                self._history.restart(own)
                pipeline = self._pipeline = Pipeline(own, self._findings, self._history)
        return pipeline.run(self.module, method, changes, args, kwargs)

    def _current_options(self) -> Options:
        """`nn.DataParallel` reads its attributes at each call, and some programs change them."""
        attributes = list(self.device_ids), self.output_device, self.dim
        if attributes != self._attributes:
            lanes, output = _placement(*attributes[:2]) if attributes[0] else ((), CPU)
            self._options = dataclasses.replace(self._options, devices=lanes, output_device=output, dim=self.dim)
            self._attributes = attributes
            self._history.restart(self._options)
        return self._options

    def _replaced_steps(self) -> bool:
        replaced = [
            name
            for name, stock in _STEPS.items()
            if name in self.__dict__
            or getattr(type(self), name) is not stock
            or stock.__module__ != TorchDataParallel.__module__
        ]
        if not replaced or self._nested:
            return False
        seen = f"{type(self).__name__} replaces {' and '.join(replaced)}, so nn.DataParallel's own forward runs."
        if CPU in self.device_ids:
            raise RuntimeError(f"{seen} That needs GPUs, but device_ids has the CPU.")
        self._findings.warn("replaced", seen, "For dpfast's speed and options, use in_dims and out_dims instead.")
        return True

    def _start_afresh(self) -> None:
        self._pipeline = None
        self._findings = FindingLog()
        self._history = History(self._options, self._findings)
        self._attributes = None
        self._nested = False
        guard.show_origin(self)

    def _replicate_for_data_parallel(self) -> FastDataParallel[T]:
        """Inside another wrapper's lane, the batch is split already and the weights are on that lane's device."""
        replica: Any = _torch.plain_replica(self)
        replica._nested = True
        return replica

    __class__ = guard.class_for_caller

    @property
    def hf_device_map(self) -> Any:
        """The module's own. It is the first thing that the Hugging Face Trainer asks of its model."""
        guard.refuse_trainer()
        return self.module.hf_device_map

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            # Protocols such as __deepcopy__ must not be answered by the module in the wrapper's place.
            if name == "module" or name.startswith("__"):
                raise
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_the_modules(name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_the_modules(name):
            delattr(self.module, name)
        else:
            super().__delattr__(name)

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        """A profiler gives every module a counter of one name. torch would take the module's for the wrapper's own."""
        if self._is_the_modules(name):
            vars(self)[_torch.BUFFERS][name] = None
        super().register_buffer(name, tensor, persistent)

    def _is_the_modules(self, name: str) -> bool:
        """Whether a read of `name` reaches the module's state, so that a write must too.

        Its methods and read-only properties are not state: `model.generate = model.method("generate")` stays here.
        """
        own = vars(self)
        if name in _OWN or name in _PASSING or name in own or name.startswith("__") or hasattr(type(self), name):
            return False
        module = own.get(_torch.CHILDREN, {}).get("module")
        if module is None or any(name in own[kind] for kind in (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN)):
            return False
        member = getattr(type(module), name, None)
        if isinstance(member, property):
            return member.fset is not None
        return not isinstance(member, types.FunctionType) and hasattr(module, name)

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only: no replicas, threads or measurements."""
        state = super().__getstate__()
        for name in _PASSING:
            del state[name]
        return state | {"_options": vars(self._options).copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # While `nn.DataParallel` names this class, its pickles open here too. The first call reads their devices.
        self._options = Options(**state["_options"]) if "_options" in state else Options((), CPU)
        vars(self).update({"dim": 0, "output_device": -1} | vars(self))  # which it leaves out where there is no GPU
        self._start_afresh()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Takes the wrapper's keys, which start with `module.`, or the bare module's."""
        if isinstance(state_dict, Mapping) and self._is_bare(state_dict, ""):
            return self.module.load_state_dict(state_dict, strict, **({"assign": True} if assign else {}))
        return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The same for a wrapper that is part of a larger model."""
        if prefix and self._is_bare(state_dict, prefix):
            for key in [key for key in state_dict if key.startswith(prefix)]:
                state_dict[prefix + _PREFIX + key.removeprefix(prefix)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _is_bare(self, state_dict: Mapping[str, Any], prefix: str) -> bool:
        own = list(self.module.state_dict())
        return sum(prefix + key in state_dict for key in own) > sum(prefix + _PREFIX + key in state_dict for key in own)


def data_parallel(
    module: nn.Module,
    inputs: Any,
    device_ids: Sequence[DeviceLike] | None = None,
    output_device: DeviceLike | None = None,
    dim: int = 0,
    module_kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """`torch.nn.parallel.data_parallel`, with `FastDataParallel`'s options. Each call sends the weights anew."""
    return call_on(FastDataParallel(module, device_ids, output_device, dim, **options), inputs, module_kwargs)


def call_on(wrapper: nn.Module, inputs: Any, module_kwargs: Mapping[str, Any] | None) -> Any:
    """Calls `wrapper` on the arguments of `data_parallel`."""
    if not isinstance(inputs, tuple) or isinstance(inputs, nn.utils.rnn.PackedSequence):
        inputs = () if inputs is None else (inputs,)
    return wrapper(*inputs, **(module_kwargs or {}))


def _placement(device_ids: Any, output_device: Any) -> tuple[tuple[torch.device, ...], torch.device]:
    """The lanes and the output device. With no GPU present, `nn.DataParallel` ignores those that it is given."""
    if device_ids is None:
        lanes = devices.visible()
    else:
        lanes = devices.parse_all(device_ids, "device_ids", must_exist=torch.cuda.device_count() > 0)
    if not lanes or (CPU not in lanes and not torch.cuda.device_count()):
        return (), CPU
    return lanes, lanes[0] if output_device is None else devices.parse(output_device, "output_device")
