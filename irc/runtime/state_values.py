"""Converts between a model's state inputs and the tensors in which a feed stores them.

A state may be stored in another order and dtype, and as the sum of two scaled terms. Each stored
tensor belongs to one stateful operator, whose attributes describe that conversion.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from irc.diagnostics import error
from irc.npu.layout import Layout
from irc.ops import npu
from irc.tensor import FLOAT16_MAX, Array, TensorType


class Store(NamedTuple):
    """The place in which one stateful operator stores its term of a state."""

    op: npu.Stateful
    layout: Layout
    memory: Array | None  # a view of the NPU's memory, or None if the host keeps the term

    @property
    def zero(self) -> float:
        """The stored number that stands for 0."""
        return self.op.value if isinstance(self.op, npu.Ring) else 0

    def read(self, on_host: Mapping[str, Array]) -> Array | None:
        if self.memory is None:
            return on_host.get(self.op.state)
        return self.layout.unpack(np.ascontiguousarray(self.memory).reshape(-1).view(np.uint8))

    def write(self, term: Array, on_host: dict[str, Array]) -> None:
        if self.memory is None:
            on_host[self.op.state] = term.reshape(self.layout.shape)
        else:
            self.layout.pack(term, packed := np.empty(self.layout.nbytes, np.uint8))
            self.memory[...] = packed.view(self.memory.dtype).reshape(self.memory.shape)

    def in_stored_order(self, state: Array) -> Array:
        """A writable view of the state, with its elements in the order in which they are stored."""
        if isinstance(self.op, npu.Cache):
            return self.op.map.view(state, writeable=True)
        order = self.op.order if isinstance(self.op, npu.Ring) else ()
        return state.transpose(order) if sorted(order) == [*range(state.ndim)] else state


def read_states(
    stores: Sequence[Store], types: Mapping[str, TensorType], on_host: Mapping[str, Array]
) -> dict[str, Array]:
    """Return each state's value, which is the sum of its stored terms."""
    states = {name: np.zeros(type.shape, type.dtype.numpy) for name, type in types.items()}
    for store in stores:
        if (term := store.read(on_host)) is not None:
            state = store.in_stored_order(states[store.op.holds])
            if term.dtype != state.dtype:
                term = (term.astype(np.float32) - store.zero) * store.op.scale
            state += term.reshape(state.shape).astype(state.dtype)
    return states


def stored_terms(stores: Sequence[Store], states: Mapping[str, Array]) -> list[tuple[Store, Array]]:
    """Split the given states into terms, and return each store with the term to write to it.

    The term with the largest scale takes as much of its state as it can, and the next takes the
    remainder. A count of 4,099 becomes 2048 * (2 + 1/512) and -1.
    """
    terms, remainders = [], dict[str, Array]()
    for store in sorted((s for s in stores if s.op.holds in states), key=lambda s: -s.op.scale):
        name, dtype = store.op.holds, store.layout.dtype
        if states[name].dtype == dtype.numpy:
            terms.append((store, store.in_stored_order(states[name]).copy()))
            continue
        rest = store.in_stored_order(remainders.setdefault(name, states[name].astype(np.float64)))
        exact = rest / store.op.scale + store.zero
        term = dtype.narrow(exact if dtype.is_float else np.rint(exact).clip(*dtype.bounds))
        if (np.isinf(term) & np.isfinite(rest)).any():
            limit = FLOAT16_MAX * store.op.scale
            raise error("float16-overflow", f"the state {name} can hold values up to {limit:g}")
        rest -= np.nan_to_num(dtype.widen(term) - store.zero, posinf=0, neginf=0) * store.op.scale
        terms.append((store, term))
    return terms
