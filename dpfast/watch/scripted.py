"""TorchScript reads sizes where no mode sees it, so its graph must show that they only go into shapes and checks."""

from __future__ import annotations

from typing import Any


def _kinds(space: str, names: str) -> frozenset[str]:
    return frozenset(f"{space}::{name}" for name in names.split())


_SHAPING = _kinds("aten", "view reshape expand zeros ones empty new_zeros new_ones new_empty len format")
_PASSING = _kinds("aten", "__getitem__ slice Int list append mul eq ne lt le gt ge __not__") | _kinds(
    "prim", "ListConstruct ListUnpack TupleConstruct TupleUnpack TupleIndex NumToTensor"
)


def computes_with_sizes(script: Any) -> bool:
    """Whether a size of any tensor may reach a value or a branch, in a scripted or traced function or module."""
    if (graph := getattr(script, "inlined_graph", None)) is None:
        return False
    nodes = (node for kind in ("aten::size", "aten::numel", "aten::len") for node in graph.findAllNodes(kind))
    stack = [node.output() for node in nodes if _is_tensor(node.inputsAt(0))]
    seen = set()
    while stack:
        if (value := stack.pop()).unique() not in seen:
            seen.add(value.unique())
            for use in value.uses():
                if (reached := _reached(use.user, use.offset, value)) is None:
                    return True
                stack += reached
    return False


def _reached(node: Any, offset: int, value: Any) -> list[Any] | None:
    """The values that a size goes on to through this node. None if the node computes with it."""
    kind = node.kind()
    if kind in _SHAPING and not _is_tensor(value):
        return []
    if kind == "prim::If":
        return [] if not node.outputsSize() and node.findAllNodes("prim::RaiseException") else None
    if kind == "prim::Loop" and offset >= 2:
        return [node.outputsAt(offset - 2), list(next(node.blocks()).inputs())[offset - 1]]
    if kind == "prim::Return" and (owner := node.owningBlock().owningNode()) is not None:
        at = offset - (owner.kind() == "prim::Loop")
        return [owner.outputsAt(at)] if at >= 0 else None
    is_number = kind == "prim::NumToTensor" or not any(map(_is_tensor, node.outputs()))
    return list(node.outputs()) if kind in _PASSING and is_number else None


def _is_tensor(value: Any) -> bool:
    return bool(value.type().kind() == "TensorType")
