"""Code whose ops do not show whether it treats each row alone, and which is therefore judged as a whole.

Some library functions sort rows, or skip work that none needs. The watch does not follow those: it checks where their
arguments have the rows, and says where their results have. TorchScript reads sizes where no mode sees it, so its graph
must show that they only go into shapes and checks.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import rnn

from ..rules import Cut
from .tags import Batch, Own, Rows, Tags, Tainted

Finish = Callable[[Any], None]
Vetted = Callable[[Mapping[str, Any], Tags], Finish | None]  # given the function's arguments by name

_ORDER = Tainted("the order or the lengths of packed sequences are used")
_LONGEST = Tainted("pad_packed_sequence has no total_length, so it pads to the longest row of the batch")


def vetted(code: types.CodeType, module: str) -> Vetted | None:
    if module == "transformers.masking_utils" and code.co_name.startswith("create_"):
        return _mask
    if module.startswith("transformers.") and code.co_name == "forward" and "top_k_index" in _parameters(code):
        return _experts
    if module == "transformers.integrations.moe" and code.co_name.endswith("experts_forward"):
        return _experts
    if module == "transformers.generation.utils" and {"unfinished_sequences", "tokens"} <= {*_parameters(code)}:
        return _stop_check
    if module.startswith("trl.") and module.endswith("chunked_logprob") and "ctx" in _parameters(code):
        return {"forward": _scores, "backward": _scores_backward}.get(code.co_name)
    return _TORCHS.get(code)


def mark_packed(packed: rnn.PackedSequence, batch: Batch, tags: Tags) -> None:
    tags.mark(packed.data, Rows(Cut(0), batch.picked(len(packed.data), is_ordered=False)))
    for order in packed[1:]:
        if order is not None:
            tags.mark(order, _ORDER)


def _parameters(code: types.CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount]


def _rows(value: Any, tags: Tags) -> Rows | None:
    tag = tags.of(value) if isinstance(value, Tensor) else None
    return tag if type(tag) is Rows and tag.numbers is None else None


def _mask(given: Mapping[str, Any], tags: Tags) -> Finish | None:
    """transformers leaves a mask out if no row needs it, which changes no value."""
    found = {own for value in given.values() if (own := _rows(value, tags))}
    if len(found) != 1 or (rows := found.pop()).cut != Cut(0):
        return None

    def finish(result: Any) -> None:
        for mask in result.values() if isinstance(result, dict) else [result]:
            if isinstance(mask, Tensor) and len(mask) == rows.batch.rows:
                tags.mark(mask, rows, is_view=True)

    return finish


def _experts(given: Mapping[str, Any], tags: Tags) -> Finish | None:
    rows = _rows(given.get("hidden_states"), tags)
    if rows is None or rows.cut.axis or _rows(given.get("top_k_index"), tags) != rows:
        return None
    return lambda result: tags.mark(result, rows) if isinstance(result, Tensor) else None


def _stop_check(given: Mapping[str, Any], tags: Tags) -> Finish | None:
    """`generate` ends once a lane's own rows have, since further steps would only pad them."""
    is_private = getattr(given.get("self"), "streamer", None) is None
    return (lambda _: None) if is_private and _rows(given["unfinished_sequences"], tags) else None


def _scores(given: Mapping[str, Any], tags: Tags) -> Finish | None:
    """trl's fused head scores each token alone, a tile of them at a time."""
    rows = _rows(given.get("hidden"), tags)
    by_token = [given.get(name) for name in ("targets", "support_ids", "score_ids")]
    if rows is None or rows.cut != Cut(0) or any(own is not None and _rows(own, tags) != rows for own in by_token):
        return None

    def finish(result: Any) -> None:
        for own in result:
            if own is not None:
                tags.mark(own, rows)

    return finish


def _scores_backward(given: Mapping[str, Any], tags: Tags) -> Finish | None:
    """It is reached only once `_scores` has let its forward pass."""

    def finish(result: Any) -> None:
        for own in result:
            if isinstance(own, Tensor):
                tags.mark(own, Own())

    return finish


def _pack(given: Mapping[str, Any], tags: Tags) -> Finish | None:
    rows = _rows(given["input"], tags)
    if rows is None or rows.cut != Cut(0 if given["batch_first"] else 1):
        return None
    if _rows(given["lengths"], tags) != Rows(Cut(0), rows.batch):
        return None
    return lambda packed: mark_packed(packed, rows.batch, tags)


def _packed_rows(value: Any, tags: Tags) -> Rows | None:
    rows = _rows(value.data, tags) if isinstance(value, rnn.PackedSequence) else None
    return rows if rows and rows.batch.source and tags.of(value.batch_sizes) == _ORDER else None


def _pad(given: Mapping[str, Any], tags: Tags) -> Finish | None:
    if (rows := _packed_rows(given["sequence"], tags)) is None or (batch := rows.batch.source) is None:
        return None
    padded = Rows(Cut(0 if given["batch_first"] else 1), batch) if given["total_length"] is not None else _LONGEST

    def finish(result: Any) -> None:
        tags.mark(result[0], padded)
        tags.mark(result[1], Rows(Cut(0), batch))

    return finish


def _recurrent(given: Mapping[str, Any], tags: Tags) -> Finish | None:
    """cuDNN's dropout has a state on each GPU, whose seed would pass for one draw for the whole batch."""
    layer, sequence = given["self"], given["input"]
    if rows := _packed_rows(sequence, tags):
        batch = rows.batch.source
    else:
        rows = _rows(sequence, tags)
        batch = rows.batch if rows and sequence.ndim == 3 and rows.cut == Cut(0 if layer.batch_first else 1) else None
    if batch is None or any(map(tags.of, layer.parameters())):
        return None
    state = Rows(Cut(1), batch)
    if any(own is not None and _rows(own, tags) != state for own in _states(given["hx"])):
        return None

    def finish(result: Any) -> None:
        tags.mark(result[0] if isinstance(sequence, Tensor) else result[0].data, rows)
        for own in _states(result[1]):
            tags.mark(own, state)

    return finish


def _states(hidden: Any) -> Any:
    return hidden if isinstance(hidden, (tuple, list)) else [hidden]


_TORCHS: dict[types.CodeType, Vetted] = {
    rnn.pack_padded_sequence.__code__: _pack,
    rnn.pad_packed_sequence.__code__: _pad,
    **{layer.forward.__code__: _recurrent for layer in (nn.RNN, nn.GRU, nn.LSTM)},
}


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
