"""The steps of a batch norm over several devices. As CPU kernels, each is one launch and takes no device memory."""

import torch

_library = torch.library.Library("aten", "IMPL")


def _wide(tensor):
    if not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python):
        raise NotImplementedError("torch has this op for CUDA only")
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _channels(x, *vectors):
    """CUDA's kernels take statistics in the type that they accumulate in, and no empty input."""
    if not x.numel() or any(vector.dtype != _wide(x).dtype for vector in vectors):
        raise RuntimeError(f"statistics of {[v.dtype for v in vectors]} do not fit an input of {x.dtype} {x.shape}")
    return [vector.view(-1, *[1] * (x.ndim - 2)) for vector in vectors]


def _axes(x):
    return [0, *range(2, x.ndim)]


def _are_channels_last(*tensors):
    """Such tensors have kernels of their own."""
    return all(x.movedim(1, -1).is_contiguous() for x in tensors)


def _stats(x, eps):
    _channels(x)
    variance, mean = torch.var_mean(_wide(x), _axes(x), correction=0)
    return mean, torch.where(variance + eps == 0, 0, (variance + eps).rsqrt())


def _normalise(x, weight, bias, mean, invstd, eps):
    mean, invstd = _channels(x, mean, invstd)
    y = (_wide(x) - mean) * invstd
    y = y if weight is None else y * weight.view_as(mean)
    return (y if bias is None else y + bias.view_as(mean)).to(x.dtype)


def _backward_reduce(grad, x, mean, invstd, weight, for_input, for_weight, for_bias):
    centre, _ = _channels(x, mean, invstd)
    total, product = _wide(grad).sum(_axes(x)), (_wide(grad) * (_wide(x) - centre)).sum(_axes(x))
    return (
        total if for_input else None,
        product if for_input else None,
        (product * invstd).to(weight.dtype) if for_weight else None,
        total.to(weight.dtype, copy=True) if for_bias else None,
    )


def _backward_input(grad, x, mean, invstd, weight, total, product, counts):
    if counts.dtype != torch.int32:
        raise RuntimeError(f"expected scalar type Int but found {counts.dtype}")
    if weight is not None and weight.dtype != mean.dtype and not _are_channels_last(grad, x):
        raise RuntimeError(f"expected scalar type {mean.dtype} but found {weight.dtype}")
    mean, invstd, total, product = _channels(x, mean, invstd, total, product)
    result = (_wide(grad) - (total + (_wide(x) - mean) * invstd.square() * product) / counts.sum()) * invstd
    return (result if weight is None else result * weight.view_as(mean)).to(x.dtype)


def register():
    _library.impl("batch_norm_stats", _stats, "CPU")
    _library.impl("batch_norm_elemt", _normalise, "CPU")
    _library.impl("batch_norm_backward_reduce", _backward_reduce, "CPU")
    _library.impl("batch_norm_backward_elemt", _backward_input, "CPU")
