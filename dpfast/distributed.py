"""Joining rows across processes, on `torch.distributed`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import sharded
from .devices import CPU
from .errors import annotate
from .plan import current_lane

__all__ = ["all_gather"]

_HEADER_BYTES = 1024  # fixed, since collectives of unequal size hang or abort the process


def all_gather(tensor: Tensor, dim: int = 0, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's `tensor`, joined on `dim` in rank order. The ranks may have different numbers of rows, 0 included.

    In backward, each rank's rows get the sum of all ranks' gradients for them. `DistributedDataParallel` then averages,
    which gives the gradient of the mean of the ranks' losses. So if each rank computes the same loss over all rows,
    the gradients are those of one process, with no factor to add. Every rank must run that backward.

    If one rank's arguments are bad or do not fit the others', every rank raises. With no process group, this returns
    `tensor`.
    """
    if current_lane() is not None:
        raise RuntimeError("all_gather was called in a lane, so once for each shard. Call it on the wrapper's output.")
    fault = _fault(tensor, dim)
    if not (dist.is_available() and dist.is_initialized()):
        if fault is not None:
            raise fault
        return tensor
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError(f"Rank {dist.get_rank()} is not in group. Call all_gather on the group's members only.")
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    wire = _wire(backends, tensor.device if isinstance(tensor, Tensor) else CPU)
    if fault is None:
        tensor, dim = sharded.plain(tensor, "all_gather"), dim % tensor.ndim
        header = _header(tensor, dim, wire)
    else:
        header = {"fault": ascii(str(fault))[1:-1][: _HEADER_BYTES // 4]}
    headers = _exchange(header, CPU if "cpu" in backends else wire, group)
    if fault is not None:
        raise fault
    _check_agreement(headers)
    sizes = tuple(header["shape"][dim] for header in headers)
    return _Join.apply(tensor, _Rows(sizes, rank, dim, wire, group))


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Every rank's number of rows in one call, and the two collectives over them."""

    sizes: tuple[int, ...]
    rank: int
    dim: int
    wire: torch.device
    group: dist.ProcessGroup | None

    def join(self, tensor: Tensor) -> Tensor:
        rows = tensor.movedim(self.dim, 0)
        padded = torch.zeros(max(self.sizes), *rows.shape[1:], dtype=rows.dtype, device=self.wire)
        padded[: len(rows)] = rows
        pieces = padded.new_empty(len(self.sizes), *padded.shape)
        if padded.numel():
            with _explained():  # as bytes, because each backend lacks some dtypes
                targets = pieces.view(len(pieces), -1).view(torch.uint8)
                dist.all_gather(list(targets), padded.view(-1).view(torch.uint8), self.group)
        parts = [piece[:size].movedim(0, self.dim) for piece, size in zip(pieces, self.sizes, strict=True)]
        return torch.cat(parts, self.dim).to(tensor.device)

    def sum_own(self, whole: Tensor) -> Tensor:
        wide = torch.promote_types(whole.dtype, torch.float32)
        total = torch.empty(whole.shape, dtype=wide, device=self.wire).copy_(whole)
        if total.numel():
            with _explained():
                dist.all_reduce(total, group=self.group)
        own = total.narrow(self.dim, sum(self.sizes[: self.rank]), self.sizes[self.rank])
        return own.to(whole.device, whole.dtype, copy=True)


class _Join(torch.autograd.Function):
    """From this rank's rows to everyone's."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: _Rows) -> Tensor:
        ctx.rows = rows
        return rows.join(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOwn.apply(sharded.plain(gradient), ctx.rows), None


class _SumOwn(torch.autograd.Function):
    """The backward of `_Join`: all ranks' gradients for this rank's rows, summed."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, rows: _Rows) -> Tensor:
        ctx.rows = rows
        return rows.sum_own(whole)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Join.apply(sharded.plain(gradient), ctx.rows), None


def _fault(tensor: Any, dim: Any) -> Exception | None:
    """Returned, not raised: the other ranks are waiting, and must hear of it first."""
    if not isinstance(tensor, Tensor):
        return TypeError(f"tensor must be a tensor, not a {type(tensor).__name__}.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return TypeError("tensor is sparse, nested, quantized or on the meta device. Pass a dense one.")
    if not isinstance(dim, int) or isinstance(dim, bool):
        return TypeError(f"dim must be an integer, not {dim!r}.")
    if not -tensor.ndim <= dim < tensor.ndim:
        fix = "Give its axis of rows." if tensor.ndim else "For one number a rank, pass tensor[None]."
        return ValueError(f"tensor has shape {list(tensor.shape)}, with no axis {dim} to join on. {fix}")
    if tensor.ndim > 32:  # so that the shape fits the header
        return ValueError(f"tensor has {tensor.ndim} axes. Flatten it to 32 or fewer.")
    return None


def _wire(backends: dict[str, str], device: torch.device) -> torch.device:
    """Where the backend takes data from. gloo would copy a GPU's to the host itself, and NCCL takes no other."""
    if backends.get(device.type, "gloo") != "gloo":
        return device
    return CPU if "cpu" in backends else torch.device("cuda", torch.cuda.current_device())


def _header(tensor: Tensor, dim: int, wire: torch.device) -> dict[str, Any]:
    return {
        "dim": dim,
        "dtype": str(tensor.dtype),
        "device type": wire.type,
        "requires_grad": tensor.requires_grad and torch.is_grad_enabled(),  # or some would wait in backward
        "shape": list(tensor.shape),
    }


def _exchange(header: dict[str, Any], device: torch.device, group: dist.ProcessGroup | None) -> list[dict[str, Any]]:
    """`all_gather_object` would need NumPy, which dpfast does not, and two collectives with a host wait each."""
    own = torch.frombuffer(bytearray(json.dumps(header).ljust(_HEADER_BYTES), "ascii"), dtype=torch.uint8).to(device)
    headers = own.new_empty(dist.get_world_size(group), _HEADER_BYTES)
    with _explained():
        dist.all_gather(list(headers), own, group)
    return [json.loads(bytes(row)) for row in headers.tolist()]


def _check_agreement(headers: list[dict[str, Any]]) -> None:
    for rank, header in enumerate(headers):
        if "fault" in header:
            raise RuntimeError(f"Rank {rank} gave all_gather a bad argument: {header['fault']}")
    first, dim = headers[0], headers[0]["dim"]
    for rank, header in enumerate(headers):
        for name, value in header.items():
            ours, theirs = first[name], value
            if name == "shape":
                ours, theirs = ([*shape[:dim], *shape[dim + 1 :]] for shape in (ours, theirs))
            if ours != theirs:
                raise ValueError(
                    f"all_gather got {name} {first[name]} on rank 0 but {value} on rank {rank}. "
                    f"Make it the same on every rank: only the size of axis {dim} may differ."
                )


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        annotate(error, "In dpfast's all_gather: another rank has died or never made this call. Look at its log.")
        raise
