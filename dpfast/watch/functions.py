"""The part of the watch that stands above autograd, where Python reads sizes and values, and passes sizes on."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch, rules
from ..errors import TORCH
from ..pystate.image import Image
from ..rules import Cut, Pool
from . import sizes
from .agreement import Agreement, Meeting
from .count import Count, plain
from .journal import SET_DATA
from .path import Step, Trail, caller, is_ours, site_of
from .proof import Proof
from .stop import Abort, Doubt, Stop, Unproven
from .tags import Entry, Own, Partial, Rows, Tag, Tainted
from .watched import Watched

_SIZES = frozenset({"shape", "size", "numel", "nelement", "nbytes", "stride", "__len__"})
_READS = frozenset({"tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__", "apply_", "map_"})
_NUMBERS = frozenset({"item", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal", "allclose"})
_SET_FLAG = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_MEANS = ("mean", "batchmean")
_HOOKS = frozenset({"register_hook", "retain_grad", "register_post_accumulate_grad_hook"})
# A tape of ops does not show what these do. cuDNN's RNNs have a state for dropout that no follower could put back.
_BEYOND_OPS = frozenset("data data_ptr storage_offset untyped_storage lstm gru rnn_tanh rnn_relu".split())  # noqa: SIM905
_SEQUENCES = frozenset({"lstm", "gru", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"})
# These parts of torch hand sizes to C++ that no mode sees, and compute nothing with them.
_MACHINERY = tuple(TORCH + name + os.sep for name in ("_functorch", "autograd", "utils", "_dynamo", "_library", "amp"))


class EndOfProbe(BaseException):
    """A Function's backward starts a backward pass of its own, which would add to `.grad`."""


class Functions:
    """Records the path, and follows the batch size through Python."""

    def __init__(
        self, watched: Watched, image: Image, agreement: Agreement, trail: Trail, pools_batchnorm: bool
    ) -> None:
        self._watched, self._agreement, self._pools_batchnorm = watched, agreement, pools_batchnorm
        self.mode = _torch.FunctionMode(self._handle)
        self.steps: set[Step] = set()
        self.meetings: dict[Hashable, Meeting | None] = {}  # None where each row has its own draw
        self.overruled: Stop | Unproven | None = None
        self.is_probing = False
        self.trail = trail
        self.proof: Proof | None = None
        self._has_no_graph = not (torch.is_grad_enabled() or torch.is_inference_mode_enabled())
        self._asked = self._drawn = 0
        self._switches, self.has_switched = _switches(), False
        self._image, self._sites = image, set[Hashable]()
        self.changed: set[int] = set()  # the image's places that have differed at some point in forward

    def _handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        watched, frame = self._watched, caller()
        watched.require_running()
        counts: list[Count] = []
        own = plain(tuple(args), counts)
        keywords = {key: plain(value, counts) for key, value in kwargs.items()}
        if watched.depth or is_ours(frame):
            return func(*own, **keywords)
        if self.proof is not None and not (watched.is_exempt or self.is_probing):
            self._provide(self.proof, func, own)
        tracer = watched.idle_tracer if sys.gettrace() is watched.idle_tracer else None
        site = watched.site = site_of(func, own, keywords, watched.base)
        if not self.is_probing:
            self.steps.add(self.trail.step(site, own, keywords))
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name in ("__get__", "__set__") else name
        if not self.has_switched and _switches() != self._switches:  # as `sdpa_kernel` does, for the whole process
            self.has_switched = True
            watched.beyond_ops("changes one of torch's switches")
        if site not in self._sites and watched.is_following:  # once for each line, so that deep models pay no more
            self._sites.add(site)
            self.changed |= self._image.changed()
        if _torch.in_function_forward():
            watched.beyond_ops("has a checkpoint or an autograd Function")
        if name in _BEYOND_OPS or func is torch.autograd.grad or _torch.saved_tensor_hooks() is not None:
            watched.beyond_ops(f"uses {name}" if name in _BEYOND_OPS else "has a checkpoint, or differentiates")
        watched.depth += 1
        watched.reads.clear()
        watched.draws.clear()
        watched.states.clear()
        try:
            if tracer is not None:
                sys.settrace(None)
            if func == SET_DATA:
                self._rebind(*own)
            call = sizes.TorchCall(name, args, kwargs, counts, lambda: func(*own, **keywords))
            result = self._observed(func, call, frame.f_code.co_filename) if watched.is_following else call.run()
            self.trail.made(result, site)
            return result
        finally:
            watched.depth -= 1
            watched.site = None
            if tracer is not None:
                sys.settrace(tracer)

    def _provide(self, proof: Proof, func: Any, args: Sequence[Any]) -> None:
        """Start again, if this call needs what the lanes get only when the proof asks for it."""
        known, turns_on = (proof.changes_arguments, proof.keeps_graph), self._has_no_graph and torch.is_grad_enabled()
        if turns_on and self._watched.is_subtree:
            self._watched.stop("forward turns gradients on")
        proof.keeps_graph |= turns_on
        if args and id(args[0]) in self._watched.pieces and not self._watched.is_subtree:
            if func is torch.detach_:  # only a method can be intercepted
                self._watched.stop("forward detaches an argument in place")
            if func == _SET_FLAG:  # it would raise on a piece of a leaf. Any other change shows when forward ends
                with _torch.no_functions():
                    proof.changes_arguments |= not args[0].is_leaf
        if known != (proof.changes_arguments, proof.keeps_graph):
            self.overruled = Unproven()
            raise Abort

    def _observed(self, func: Any, call: sizes.TorchCall, file: str) -> Any:
        if call.name == "_backward_hooks" and func.__name__ == "__set__":
            # torch moves the view's hooks while it holds the view's lock, which a look at its graph would wait for.
            self._watched.stopped = self._watched.stopped or Stop("an autograd Function writes to a view")
            return call.run()
        if call.name in _SIZES:
            return self._size(call, file)
        if torch.is_grad_enabled() and not self.is_probing:
            if call.name == "grad_fn" and not file.startswith(TORCH):
                self._watched.stop("forward takes a node of the autograd graph, which may be given a hook")
            is_alias = call.name == "is_leaf" and id(call.args[0]) in self._watched.places
            if is_alias and not file.startswith(TORCH) and not call.run():
                self._watched.stop("forward asks whether a weight is a leaf")
        if not self.is_probing:  # with gradients off too, as they are inside the next Function
            with _torch.no_functions():
                for _, tensor in rules.operands(dict(enumerate((*call.args, *call.kwargs.values())))):  # type: ignore[arg-type]
                    self._watched.note_function(tensor)
        return self._met(call, self._follow(func, call))

    def _follow(self, func: Any, call: sizes.TorchCall) -> Any:
        watched, name, tag = self._watched, call.name, self._tag(*call.args[:1])
        if name in ("__repr__", "__format__"):
            text = self._unfollowed(call.run)
            watched.counts.spelt.update([text] if tag else [])
            return text
        if name in _NUMBERS or name in _READS:
            watched.reads_state |= tag is None
            if name in _READS and type(tag) is Entry:
                watched.exempt()
            elif name in _READS and tag and type(tag) is not Own:
                watched.stop(f"{name} takes rows to the host")
        elif name in _HOOKS and (name != "retain_grad" or tag):
            watched.stop("forward puts a hook on a tensor")
        elif name == "backward":
            if self.is_probing:
                raise EndOfProbe
            watched.stop("forward starts a backward pass")
        elif name == "data_ptr":
            watched.has_kernels |= tag is not None
        elif func is torch.autograd.grad:
            return self._gradients(call)
        elif name == "grad" and not watched.journal.is_new(call.args[0]):
            watched.stop("forward reads a gradient")  # as `zero_grad` does, and a replica's weights have none
        elif name in _SEQUENCES and type(tag) is Rows and _time_axis(call) == tag.cut.axis:
            watched.stop(f"{name} takes the axis that was cut for time", Doubt.TIME)
        elif name == "multi_head_attention_forward" and type(tag) is Rows and self._attends_by_row(call, tag):
            output, weights = self._unfollowed(call.run)
            by_row = weights if weights is None else self._marked(weights, Rows(Cut(0), tag.batch))
            return self._marked(output, tag), by_row
        elif name == "one_hot" and type(tag) is Rows and not call.counts and call.get(1, "num_classes", -1) >= 0:
            return self._marked(self._unfollowed(call.run), Rows(tag.cut, tag.batch))  # it only checks the range
        elif name == "batch_norm" and self._pools_batchnorm and (tag is None or type(tag) is Rows):
            return self._pooled_norm(call, tag)
        result = sizes.follow(call, watched, self._tag, self._unfollowed, self._marked)
        averages = call.kwargs.get("reduction") in _MEANS and call.kwargs.get("size_average") is not False
        if averages and self._tag(result) == Partial(Pool.SUM, True):
            return self._marked(result, Partial(Pool.MEAN, True))  # torch has divided by a size that is no `Count`
        return result

    def _attends_by_row(self, call: sizes.TorchCall, query: Rows) -> bool:
        """It folds the heads into the rows in ways that a single row would not show."""
        if call.counts or query != Rows(Cut(1), query.batch) or any(self._tag(own) != query for own in call.args[1:3]):
            return False
        padding, mask = call.kwargs.get("key_padding_mask"), call.kwargs.get("attn_mask")
        rest = [*call.args[3:], *(own for own in call.kwargs.values() if own is not padding and own is not mask)]
        wanted = [(own, None if own is None else Rows(Cut(0), query.batch)) for own in (padding, mask)]
        wanted[1] = (mask, None) if mask is not None and mask.ndim == 2 else wanted[1]
        return all(self._tag(own) == tag for own, tag in wanted) and not any(map(self._tag, rest))

    def _size(self, call: sizes.TorchCall, file: str) -> Any:
        result, tag = call.run(), self._tag(*call.args[:1])
        if type(tag) is Tainted:
            self._watched.doubt(tag.reason)
        if type(tag) is Entry and not file.startswith(TORCH):
            self._watched.doubt("forward reads the size of a table that has as many entries as there are lanes")
        if type(tag) is not Rows or file.startswith(_MACHINERY):
            return result
        counts, axis = self._watched.counts, tag.cut.axis
        if call.name == "stride":
            if max(result if isinstance(result, tuple) else [result]) > call.args[0].stride(axis):
                self._watched.doubt("a stride depends on the batch size")
            return result
        if type(result) is torch.Size:
            return torch.Size([counts.of(n, tag.batch) if at == axis else n for at, n in enumerate(result)])
        if call.name == "__len__":
            if axis == 0 and not file.endswith("frames.py"):
                self._watched.doubt("Python computes with the batch size")  # `len` takes only a real int
            return result
        is_rows = call.name != "size" or call.get(1, "dim") % call.args[0].ndim == axis
        return counts.of(result, tag.batch) if is_rows else result

    def _met(self, call: sizes.TorchCall, result: Any) -> Any:
        """Note what the other shards must agree on here. A truth that torch keeps to itself only checks arguments."""
        watched = self._watched
        if watched.reads and type(result) is not bool:
            given = (type(self._tag(own)) for own in (*call.args, *call.kwargs.values()))
            if call.name in _NUMBERS or Partial in given:
                watched.stop("a truth about the batch is used as a number")
        found: set[Meeting | None] = {*watched.draws, *(watched.reads[-1:] if type(result) is bool else ())}
        if not found:
            return result
        meeting = self.meetings.setdefault(watched.site, next(iter(found)))
        if found != {meeting} or (self.is_probing and (meeting or not watched.has_restored)):
            watched.stop("a branch or a random draw depends on the batch")
        if isinstance(meeting, str):
            self._agreement.lead(self._drawn, watched.states[meeting])
            self._drawn += 1
        if not isinstance(meeting, Pool):
            return result
        self._asked += 1
        try:
            return self._agreement.answer(self._asked - 1, result, meeting)
        except (Stop, Unproven) as overruled:
            self.overruled = overruled
            raise Abort from None

    def _rebind(self, tensor: Tensor, data: Tensor) -> None:
        watched = self._watched
        if not watched.journal.is_new(tensor):
            if watched.is_following and (self._tag(data) or id(tensor) not in watched.places):
                watched.stop("forward puts new memory under a tensor that outlives the call")
            watched.journal.rebinding(tensor)
            watched.rebound.update([watched.places[id(tensor)]] if id(tensor) in watched.places else [])
        elif watched.is_following and self._tag(data) != self._tag(tensor):
            watched.stop("forward puts other rows under a tensor")

    def _gradients(self, call: sizes.TorchCall) -> Any:
        """A gradient has its input's layout, even where no row has gone into its values."""
        watched = self._watched
        outputs, inputs = (own if isinstance(own, Sequence) else (own,) for own in call.args[:2])
        ends = [self._tag(own) for own in outputs]
        if any(type(tag) is Partial and tag.pool is not Pool.SUM for tag in ends):
            watched.stop("forward differentiates a mean over the rows")
        gradients = call.run()
        for own, gradient in zip(inputs, gradients, strict=True):
            if gradient is not None and any(ends) and self._tag(gradient) is None:
                self._marked(gradient, self._tag(own) or Partial(Pool.SUM, False), is_view=True)
        return gradients

    def _pooled_norm(self, call: sizes.TorchCall, tag: Tag) -> Any:
        """`sync_batchnorm` gives one device's result by itself, with ops on every lane's tensors."""
        state = [own for own in (*call.args[1:], *call.kwargs.values()) if isinstance(own, Tensor)]
        self._watched.journal.save(own for own in state if not own.requires_grad)
        with _torch.no_dispatch():
            result = call.run()
        with _torch.no_functions():
            self._watched.journal.made(result)
            self._watched.tags.memory(result).is_measure = True
            for own in state:
                self._watched.note_write(None if own.requires_grad else own)
        return self._marked(result, tag)

    def _tag(self, value: Any = None) -> Tag:
        if not isinstance(value, Tensor):
            return None
        with _torch.no_functions():
            return self._watched.tags.of(value)

    def _marked(self, tensor: Tensor, tag: Tag, is_view: bool = False) -> Tensor:
        with _torch.no_functions():
            self._watched.tags.mark(tensor, tag, is_view=is_view)
        return tensor

    def _unfollowed(self, run: Callable[[], Any]) -> Any:
        self._watched.paused += 1
        try:
            return run()
        finally:
            self._watched.paused -= 1


def _switches() -> list[Any]:
    return [sys.stdout, sys.stderr, *(getter() for getter in _torch.backend_flags().values())]


def _time_axis(call: sizes.TorchCall) -> int | None:
    """The recurrent functions end with `batch_first`, unless their input is packed or has no batch."""
    if call.args[0].ndim != 3:
        return None
    return 0 if call.name == "multi_head_attention_forward" else int(call.args[-1] is True)
