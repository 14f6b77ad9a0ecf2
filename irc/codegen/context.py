"""Tracks where each value is stored during lowering, and adds the transfers that its users need.

Host steps are placed as early as possible, so that they interrupt the NPU as seldom as possible.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from irc.codegen.broadcasts import LARGE_CONSTANT, periodic
from irc.codegen.buffers import layout_of, require_room_for, scratch
from irc.codegen.copies.atoms import AtomCopier
from irc.codegen.copies.moves import move
from irc.codegen.copies.slab import Slab
from irc.codegen.plan import UNPLACED, LayerPhase, Plan, Transfer
from irc.codegen.routes import Phase, Route, blaming
from irc.diagnostics import error
from irc.index_map import IndexMap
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


class Gathering(NamedTuple):
    """The memory in which a Concat collects its operands."""

    whole: Slab
    slots: list[Slab]  # the part of `whole` that each operand is written to
    # If the slots have gaps between them, the indices of the real channels.
    picks: Array | None = None


class _Resident(NamedTuple):
    slab: Slab
    section: int  # the index of the plan section whose tasks write the value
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
        self.gatherings: dict[str, Gathering] = {}
        self.values = lru_cache(maxsize=2)(self._checked_constant)
        self._section = 0
        self._tasks = 0
        self._on_npu: dict[str, _Resident] = {}
        # This maps each value on the host to the first plan section that can use it.
        self._on_host = dict.fromkeys(graph.inputs, 0)
        self._packed: dict[tuple[str, Layout | WeightBlock], Ref] = {}
        # These packing steps join the plan only when a chosen task first reads their buffer.
        self._uploads: dict[Buffer, Transfer] = {}
        self._updated: dict[Buffer, int] = {}  # for each cache, the section that updates it
        self._derived: dict[str, Ref] = {}
        # Likewise, the tasks that write these derived buffers join the plan only when they are
        # needed.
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
        if resident := self._on_npu.get(node.name):
            if not resident.slab.volume():
                resident = self._on_npu[node.name] = self._dense(node.name)
            volume = resident.slab.volume()
            assert volume
            return volume
        layout = layout_of(node.type)
        return Volume.of(layout, self.packed(node.name, layout))

    def slid_over(self, node: Node[Any], layer: ConvLayer) -> tuple[Volume, ConvLayer]:
        """Return the volume from which `layer` reads its input `node`, and the layer adjusted to
        it.

        A ring's window may have gaps. A convolution can skip those, so no copy is made.
        """
        if (slab := self.slab(node)).volume():
            return self.volume(node), layer
        volume, frames = slab.with_gaps()
        return volume, replace(layer, item_frames=frames)

    def slab(self, node: Node[Any]) -> Slab:
        if node.name in self._on_npu:
            return self._on_npu[node.name].slab
        return Slab.of(self.volume(node), layout_of(node.type))

    def is_finite(self, node: Node[Any]) -> bool:
        return node.name not in self._masked

    def copier(self, node: Node[Any]) -> AtomCopier:
        return AtomCopier(node.origin, node.type.dtype, self.options, self.is_finite(node))

    def packed(self, name: str, form: Layout | WeightBlock) -> Ref:
        """Return the buffer that holds a value in the given packed form.

        A constant is packed at compile time. Any other value is packed by the host on each run.
        """
        if (name, form) in self._packed:
            return self._packed[name, form]
        if isinstance(form, Layout) and self.is_large_constant(name, form):
            buffer = periodic(name, form, lambda: self.values(name)).buffer
        elif self.graph.is_constant(name):
            buffer = Buffer(name, form.nbytes, lambda memory: form.pack(self.values(name), memory))
        else:
            self.fetch(name)
            buffer = Buffer(name, form.nbytes)
            step = (
                Pack(name, form, UNPLACED, self.layer)
                if isinstance(form, Layout)
                else PackWeights(name, form, UNPLACED, self.layer)
            )
            self._uploads[buffer] = Transfer(step, Ref(buffer))
        return self._packed.setdefault((name, form), Ref(buffer))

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
        if name not in self._derived:
            ref = Ref(Buffer(name, size))
            self._writers[ref.buffer] = making(ref)
            self._derived[name] = ref
        ref = self._derived[name]
        return ref, route.microseconds if (route := self._writers.get(ref.buffer)) else 0

    def result(self, node: Node[Any]) -> Volume:
        home = self.homes.get(node.name)
        volume = (home and home.volume()) or scratch(node.name, layout_of(node.type))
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
        for phase in phases:
            self._add_phase(phase, self.layer, node.origin)
        if isinstance(node.op, npu.Cache) and isinstance(result, Volume):
            self._update_in_place(node, Slab.of(result, layout_of(node.type)))
        elif result is not None:
            slab = result if isinstance(result, Slab) else Slab.of(result, layout_of(node.type))
            self._upload(slab.ref.buffer)
            self._on_npu[node.name] = _Resident(slab, self._section, self.layer)

    def _update_in_place(self, node: Node[Any], cache: Slab) -> None:
        """Add the host step that writes a cache's new elements directly into NPU memory.

        The NPU waits for that step only when a task first reads the cache.
        """
        section = self._updated[cache.ref.buffer] = max(map(self.fetch, node.operands))
        types = tuple(self.graph.types(node.inputs))
        step = Compute(f"{node.name} update", node.op, node.inputs, types, self.layer, UNPLACED)
        self.plan.section(section).host.append(Transfer(step, cache.ref))
        self._on_npu[node.name] = _Resident(cache, section - 1, self.layer)

    def run_on_host(self, node: Node[Any]) -> None:
        section = max(map(self.fetch, node.operands))
        types = tuple(self.graph.types(node.inputs))
        step = Compute(node.name, node.op, node.inputs, types, self.layer)
        self.plan.section(section).host.append(step)
        self._on_host[node.name] = section

    def fetch(self, name: str) -> int:
        """Make a value available on the host, and return the first section that can use it."""
        if name in self._on_host:
            return self._on_host[name]
        if self.graph.is_constant(name):
            self.plan.host_constants[name] = self.values(name)
            return self._on_host.setdefault(name, 0)
        (slab, section, layer), node = self._dense(name), self.graph[name]
        step = Unpack(name, layout_of(node.type), UNPLACED, layer)
        self.plan.section(section + 1).host.append(Transfer(step, slab.ref))
        return self._on_host.setdefault(name, section + 1)

    def close_gaps(self, node: Node[Any]) -> None:
        """Give a node dense copies of its operands, and a separate dense buffer for its result."""
        self.homes.pop(node.name, None)
        self.gatherings.pop(node.name, None)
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
            copy = move(self.copier(node), IndexMap.identity(node.type.size), resident.slab, dense)
        for phase in copy.build():
            self._add_phase(phase, resident.layer, node.origin)
        return _Resident(dense, self._section, resident.layer)

    def _add_phase(self, phase: Phase, layer: int, name: str) -> None:
        self._tasks += sum(map(len, phase))
        require_room_for(self._tasks, name)
        for chain in phase:
            for task in chain:
                for ref in task.refs.values():
                    self._upload(ref.buffer)
                    if writer := self._writers.pop(ref.buffer, None):
                        for earlier in writer.build():
                            self._add_phase(earlier, layer, name)
        self.plan.section(self._section).phases.append(LayerPhase(layer, phase))

    def _upload(self, buffer: Buffer) -> None:
        self._section = max(self._section, self._updated.get(buffer, 0))
        if transfer := self._uploads.pop(buffer, None):
            section = self._on_host[transfer.step.value]
            self.plan.section(section).host.append(transfer)
            self._section = max(self._section, section)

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
