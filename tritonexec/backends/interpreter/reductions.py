"""`tl.reduce` and `tl.associative_scan` as trees, like a GPU's: the combiner sees whole blocks at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

Arrays = list[np.ndarray]

_KNOWN_COMBINERS: dict[int, np.ufunc] = {
    id(tl.standard._sum_combine): np.add,
    id(tl.standard._prod_combine): np.multiply,
    id(tl.standard._elementwise_max): np.fmax,
    id(tl.standard._elementwise_min): np.fmin,
}


def reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    blocks = [input] if isinstance(input, tl.tensor) else list(input)
    combine, axis = _on_arrays(combine_fn, blocks), tl.core._unwrap_if_constexpr(axis)
    arrays = [block.handle.data for block in blocks]
    rank = arrays[0].ndim
    arrays = [x.ravel() if axis is None else np.moveaxis(x, axis, 0) for x in arrays]
    while half := len(arrays[0]) // 2:
        arrays = combine([x[:half] for x in arrays], [x[half:] for x in arrays])
    if not keep_dims:
        arrays = [x.reshape(x.shape[1:]) for x in arrays]
    else:
        arrays = [x.reshape((1,) * rank) if axis is None else np.moveaxis(x, 0, axis) for x in arrays]
    results = _as_tensors(arrays, blocks)
    return results[0] if isinstance(input, tl.tensor) else tuple(results)


def scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    blocks = [input] if isinstance(input, tl.tensor) else list(input)
    combine, axis = _on_arrays(combine_fn, blocks), int(axis)
    order = slice(None, None, -1 if reverse else 1)
    arrays = [np.moveaxis(block.handle.data, axis, 0)[order] for block in blocks]
    distance = 1
    while distance < len(arrays[0]):
        # The first lanes wrap round only to keep the block's size a power of two; they are then dropped.
        combined = combine([np.roll(x, distance, 0) for x in arrays], arrays)
        arrays = [np.concatenate([x[:distance], new[distance:]]) for x, new in zip(arrays, combined)]
        distance *= 2
    results = _as_tensors([np.moveaxis(x[order], 0, axis) for x in arrays], blocks)
    return results[0] if isinstance(input, tl.tensor) else tuple(results)


def topk(x: tl.tensor, k: Any, dim: Any = None, descending: Any = True) -> tl.tensor:
    """One sort in NumPy, where Triton's network would take a pass over the block for each of its steps."""
    ordered = np.sort(x.handle.data)[..., :: -1 if descending else 1]
    return _as_tensors([ordered[..., : int(k)].copy()], [x])[0]


def _on_arrays(combiner: Any, blocks: Sequence[tl.tensor]) -> Callable[[Arrays, Arrays], Arrays]:
    known = _KNOWN_COMBINERS.get(id(combiner))
    if known and not blocks[0].dtype.is_bool():
        return lambda left, right: [known(left[0], right[0])]

    def combine(left: Arrays, right: Arrays) -> Arrays:
        results = combiner(*_as_tensors(left, blocks), *_as_tensors(right, blocks))
        return [each.handle.data for each in ([results] if isinstance(results, tl.tensor) else results)]

    return combine


def _as_tensors(arrays: Arrays, like: Sequence[tl.tensor]) -> list[tl.tensor]:
    return [
        tl.tensor(
            TensorHandle(np.atleast_1d(array), block.dtype),
            tl.block_type(block.dtype, list(array.shape)) if array.ndim else block.dtype,
        )
        for array, block in zip(arrays, like)
    ]
