"""Tracks where each value is stored during lowering, and adds the transfers that its users need.

Host steps are placed as early as possible, so that they interrupt the NPU as seldom as possible.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from irc.codegen.broadcasts import LARGE_CONSTANT, periodic
from irc.codegen.buffers import constant, layout_of, require_room_for, scratch
from irc.codegen.copies.atoms import AtomCopier
from irc.codegen.copies.moves import move
from irc.codegen.copies.slab import Slab
from irc.codegen.plan import FIRST_NPU_TURN, UNPLACED, HostWork, LayerPhase, Plan
from irc.codegen.routes import Phase, Route, blaming
from irc.diagnostics import error
from irc.ir.graph import Graph, Node
from irc.npu.cost import TIMINGS
from irc.npu.cubes import Buffer, Ref, Volume
from irc.npu.layout import Layout
from irc.npu.tiling import ConvLayer
from irc.npu.weights import WeightBlock
from irc.ops import Cast, npu
from irc.options import Options
from irc.program.steps import Compute, Pack, PackWeights, Unpack
from irc.tensor import Array, DType


class _Resident(NamedTuple):
    slab: Slab
    turn: int  # the turn of the plan whose tasks write the value
    layer: int


class Context:
    def __init__(
        self, graph: Graph, options: Options, masked: set[str], is_final: bool = False
    ) -> None:
        self.graph = graph
        self.options = options
        # If false, this context only serves a cost estimate, and its constants are placeholders.
        self.is_final = is_final
        self.timing = TIMINGS[options.target]
        self.plan = Plan()
        self._masked = masked  # the names of the values that may hold infinities
        # Each of these values should be written directly into part of a Concat or a ring.
        self.homes: dict[str, Slab] = {}
        self.interleaved: set[str] = set()
        self.scratch = cache(scratch)  # This gives the same memory whenever it is asked again.
        self.values = lru_cache(maxsize=2)(self._checked_constant)
        self._turn = FIRST_NPU_TURN
        self._tasks = 0
        self._on_npu: dict[str, _Resident] = {}
        # This gives the turn in which the host makes each value, or writes each buffer.
        self._ready: dict[str | Buffer, int] = dict.fromkeys(graph.inputs, 0)
        self._shared: dict[Hashable, Ref] = {}  # the packed and the derived buffers
        # The tasks that write a derived buffer join the plan only when a chosen task reads it.
        self._writers: dict[Buffer, Route] = {}

    @property
    def layer(self) -> int:
        """The index of the layer that is being lowered."""
        return len(self.plan.layers)

    def input(self, node: Node[Any], position: int = 0) -> Node[Any]:
        return self.graph[node.inputs[position] or ""]

    def is_on_npu(self, name: str) -> bool:
        return name in self._on_npu

    def volume(self, node: Node[Any]) -> Volume:
        """Return a node's value as a volume in NPU memory.

        A value that is on the host or constant is packed. A window of a ring that has gaps is
        copied.
        """
        if volume := self.slab(node).volume():
            return volume
        dense = self._on_npu[node.name] = self._dense(node.name)
        return Volume.of(layout_of(node.type), dense.slab.ref)

    def slid_over(self, node: Node[Any], layer: ConvLayer) -> tuple[Volume, ConvLayer]:
        """Return the volume from which `layer` reads its input `node`, and the layer adjusted to
        it.

        A ring's window may have gaps. A convolution can skip those, so no copy is made.
        """
        if volume := self.slab(node).volume():
            return volume, layer
        volume, frames = self.slab(node).with_gaps()
        return volume, replace(layer, item_frames=frames)

    def slab(self, node: Node[Any]) -> Slab:
        if node.name in self._on_npu:
            return self._on_npu[node.name].slab
        layout = layout_of(node.type)
        return Slab.of(Volume.of(layout, self.packed(node.name, layout)), layout)

    def is_finite(self, node: Node[Any]) -> bool:
        return node.name not in self._masked

    def copier(self, node: Node[Any]) -> AtomCopier:
        return AtomCopier(node.origin, node.type.dtype, self.options, self.is_finite(node))

    def packed(self, name: str, form: Layout | WeightBlock) -> Ref:
        """Return the buffer that holds a value in the given packed form.

        A constant is packed at compile time. Any other value is packed by the host on each run.
        """
        if (name, form) in self._shared:
            return self._shared[name, form]
        if isinstance(form, Layout) and self.is_large_constant(name, form):
            ref = periodic(name, form, lambda: self.values(name))
        elif self.graph.is_constant(name):
            ref = constant(name, form, lambda: self.values(name))
        else:
            ref = Ref(Buffer(name, form.nbytes))
            step = (
                Pack(name, form, UNPLACED, self.layer)
                if isinstance(form, Layout)
                else PackWeights(name, form, UNPLACED, self.layer)
            )
            self._add_host_work(self.fetch(name), HostWork(step, ref))
        return self._shared.setdefault((name, form), ref)

    def is_large_constant(self, name: str, layout: Layout) -> bool:
        """Whether a value is a constant that is large enough to be searched for repeats.

        The placeholder constants of a cost estimate never are.
        """
        return self.is_final and layout.nbytes >= LARGE_CONSTANT and self.graph.is_constant(name)

    def derived(self, name: str, size: int, making: Callable[[Ref], Route]) -> tuple[Ref, float]:
        """Return a shared buffer that the tasks of `making` compute, and its remaining cost.

        Those tasks run once, before the first task that reads the buffer. The cost is their
        microseconds until they have joined the plan, and 0 afterwards.
        """
        if (ref := self._shared.get(name)) is None:
            ref = Ref(Buffer(name, size))
            self._writers[ref.buffer] = making(ref)
            self._shared[name] = ref
        return ref, route.microseconds if (route := self._writers.get(ref.buffer)) else 0

    def result(self, node: Node[Any]) -> Volume:
        home = self.homes.get(node.name)
        volume = (home and home.volume()) or self.scratch(node.name, layout_of(node.type))
        return volume.interleaved() if node.name in self.interleaved else volume

    def result_slab(self, node: Node[Any]) -> Slab:
        """Return the memory to which a copying node should write its result.

        Unlike other tasks, a copy can write any strided part of a Concat. It does so if the Concat
        is its only user.
        """
        if node.name in self.homes and self.graph.use_count(node.name) == 1:
            return self.homes[node.name]
        return Slab.of(self.result(node), layout_of(node.type))

    def run_on_npu(
        self, node: Node[Any], result: Volume | Slab | None, phases: list[Phase]
    ) -> None:
        self._add_phases(phases, self.layer, node.origin)
        if isinstance(result, Volume):
            result = Slab.of(result, layout_of(node.type))
        if result:
            self._on_npu[node.name] = _Resident(result, self._turn, self.layer)
            if isinstance(node.op, npu.Cache):
                self.run_on_host(node, result.ref)

    def run_on_host(self, node: Node[Any], cache: Ref | None = None) -> None:
        """Add the host step that computes a node, or that updates a `cache` in NPU memory."""
        name, address = (f"{node.name} update", UNPLACED) if cache else (node.name, None)
        types = tuple(self.graph.types(node.inputs))
        step = Compute(name, node.op, node.inputs, types, self.layer, address)
        self._add_host_work(max(map(self.fetch, node.operands)), HostWork(step, cache))

    def fetch(self, name: str) -> int:
        """Make a value available on the host, and return the first turn that can use it."""
        if name in self._ready:
            return self._ready[name]
        if self.graph.is_constant(name):
            self.plan.host_constants[name] = self.values(name)
            return self._ready.setdefault(name, 0)
        slab, turn, layer = self._dense(name)
        step = Unpack(name, layout_of(self.graph[name].type), UNPLACED, layer)
        turn = max(turn + 1, self._ready.get(slab.ref.buffer, 0))
        self._add_host_work(turn, HostWork(step, slab.ref))
        return turn

    def close_gaps(self, node: Node[Any]) -> None:
        """Give a node dense copies of its operands, and a separate dense buffer for its result."""
        self.homes.pop(node.name, None)
        self.interleaved.discard(node.name)
        # A convolution reads its depth window's input directly, so that must be dense too.
        windows = (
            x
            for x in map(self.graph.__getitem__, node.operands)
            if isinstance(x.op, npu.DepthWindow)
        )
        for name in filter(self.is_on_npu, [*node.operands, *(x.operands[0] for x in windows)]):
            self._on_npu[name] = self._dense(name)

    def _dense(self, name: str) -> _Resident:
        resident, node = self._on_npu[name], self.graph[name]
        if (volume := resident.slab.volume()) and volume.is_dense:
            return resident
        dense = Slab.of(scratch(name, layout_of(node.type)), layout_of(node.type))
        with blaming(name):
            copy = move(self.copier(node), resident.slab, dense)
        self._add_phases(copy.build(), resident.layer, node.origin)
        return _Resident(dense, self._turn, resident.layer)

    def _add_host_work(self, turn: int, work: HostWork) -> None:
        self.plan.turns[turn].append(work)
        self._ready[work.result] = turn

    def _add_phases(self, phases: list[Phase], layer: int, name: str) -> None:
        """Add phases to the plan, after the host steps and the tasks that make their operands."""
        for phase in (LayerPhase(layer, chains) for chains in phases):
            self._tasks += len(phase.tasks)
            require_room_for(self._tasks, name)
            for buffer in phase.buffers:
                self._turn = max(self._turn, self._ready.get(buffer, 0) + 1)
                if writer := self._writers.pop(buffer, None):
                    self._add_phases(writer.build(), layer, name)
            self.plan.turns[self._turn].append(phase)

    def _checked_constant(self, name: str) -> Array:
        """Return a constant's array, or raise if casting it to float16 overflowed."""
        array = self.graph.constant(name).array
        if array.dtype == np.float16 and ((array.view(np.uint16) & 0x7FFF) == 0x7C00).any():
            node = self.graph[name]
            while node.operands and not isinstance(node.op, Cast):
                node = self.input(node)
            if node.operands and node.type.dtype is DType.FLOAT16:
                _refuse_overflow(node, self.graph.constant(node.operands[0]).values)
        return array


def _refuse_overflow(cast: Node[Any], values: Array) -> None:
    finite = values[np.isfinite(values)]
    if np.isinf(DType.FLOAT16.narrow(finite)).any():
        message = (
            f"the constant {cast.origin} holds {np.abs(finite).max():g}, but float16 ends at "
            "65504; rescale it, or compile with the precision tf32 or bfloat16"
        )
        raise error("float16-overflow", message, cast.location)
