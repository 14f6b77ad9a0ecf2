"""Runs a model part by part, each on the NPU or on onnxruntime."""

import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from irc.apps.cpu import Cpu
from irc.apps.disk_cache import DiskCache
from irc.apps.partition import Part, could_be_setting, is_all_ones, next_part
from irc.apps.programs import Loader, Programs
from irc.compiler import compile_with
from irc.data.files import PathLike
from irc.diagnostics import Diagnostic, IrcError, error, listing, warn
from irc.frontend.onnx.model import node_label
from irc.frontend.onnx.tensors import type_of_array
from irc.frontend.onnx.translation import Model, Translation
from irc.ir.graph import Graph
from irc.npu.cost import host_us
from irc.options import Options, Precision
from irc.passes.manager import PassFailure
from irc.program import Program
from irc.program.kernels import kernel_us

Values = dict[str, Any]

# A part whose shapes depend on data is recompiled often, which pays off only if it does a lot of
# work. This much time on the host is about 80 million multiply-adds.
_LEAST_US_TO_RECOMPILE = 5000
_TOO_LIGHT = "too-light"
_MOST_REFUSALS = 1024  # the most refused shapes that a part remembers
# Errors whose rules start with these prefixes are faults in the call or the machine. They are
# raised, since falling back to the CPU would hide them.
_MISTAKES = ("option-", "calibration-", "image-", "unknown-layer", "file-", "wrong-", "driver-")


@dataclass
class Resources:
    """What all the parts of a session's model share."""

    model: Model | IrcError  # the error, if irc cannot read any of it
    outputs: Sequence[str]
    digest: str  # a hash of the model and its calibration data
    loader: Loader
    disk: DiskCache
    cpu: Cpu
    samples: list[Values]  # for calibration
    dump_dir: PathLike | None

    def normalized(self, values: Values) -> Values:
        """Return `values` with each uint8 image converted to the floats that the model takes."""
        values = dict(values)
        for name, image in self.loader.options.images.items():
            if name in values:
                pixels = values[name][..., :: -1 if image.order == "BGR" else 1]
                floats = ((pixels - np.array(image.mean)) / image.std).astype(self.cpu.dtype(name))
                values[name] = np.moveaxis(floats, -1, image.channel_axis or 0)
        return values


class Stage:
    """One part of the model. It runs on onnxruntime for the shapes that irc refuses."""

    def __init__(self, resources: Resources, part: Part, earlier: Sequence["Stage"]) -> None:
        self._resources, self._part, self._earlier = resources, part, earlier
        self.programs = Programs(resources.loader)
        self._refusals: dict[Hashable, Diagnostic] = {}  # by shapes and settings
        self._reasons = part.reasons
        self._on_cpu: Any = None
        self._has_warned = False

    def run(self, values: Values, run_options: Any) -> Values:
        part = self._part
        if part.reasons:
            return self._run_on_cpu(values, run_options)
        inputs = {name: values[name] for name in part.inputs}
        shapes = [x.shape for x in inputs.values()]
        fixed = [*part.settings, *(name for name in part.masks if is_all_ones(inputs[name]))]
        key = (*shapes, *((name, inputs.pop(name).tobytes()) for name in fixed))
        if (refusal := self._refusals.get(key)) is None:
            try:
                outputs = self.programs.run(key, partial(self._program, key, values, fixed), inputs)
                self._reasons = []
                return outputs
            except IrcError as raised:
                if (refusal := raised.diagnostics[0]).rule.startswith(_MISTAKES):
                    raise
        self._reasons = [refusal.message]
        # This raises if the inputs themselves are wrong.
        outputs = self._run_on_cpu(values, run_options)
        if refusal.rule != _TOO_LIGHT and not self._has_warned:
            self._has_warned = True
            results = listing(part.outputs, "and", most=3)
            warn(f"onnxruntime computes {results} in the NPU's place: {refusal.message}")
        if len(self._refusals) >= _MOST_REFUSALS:
            self._refusals.clear()
        self._refusals[key] = refusal
        return outputs

    def summary(self) -> dict[str, Any]:
        """Report where the part last ran, and why."""
        program = None if self._reasons else self.programs.latest()
        return {
            "runs_on": "onnxruntime" if self._reasons else "npu",
            "reasons": self._reasons,
            "nodes": self._part.nodes,
            "inputs": self._part.inputs,
            "outputs": self._part.outputs,
            "program": program and program.summary(),
        }

    def _run_on_cpu(self, values: Values, run_options: Any = None) -> Values:
        values, outputs = self._resources.normalized(values), self._part.outputs
        if self._on_cpu is None:
            reason = self._reasons[0] if self._reasons else "a later part must be calibrated"
            self._on_cpu = self._resources.cpu.open(values, outputs, reason)
        inputs = {input.name: values[input.name] for input in self._on_cpu.get_inputs()}
        return dict(zip(outputs, self._on_cpu.run(outputs, inputs, run_options), strict=True))

    def _program(
        self, shapes: Hashable, values: Values, fixed: list[str], options: Options
    ) -> Program:
        resources = self._resources
        compiled = partial(self._compiled, values, fixed, options)
        key = resources.digest, self._part.inputs, self._part.outputs, shapes, options
        return compiled() if resources.dump_dir else resources.disk.program(key, compiled)

    def _compiled(self, values: Values, fixed: list[str], options: Options) -> Program:
        model, part = self._resources.model, self._part
        assert isinstance(model, Model)
        arrays = self._resources.normalized({name: values[name] for name in part.inputs})
        types = {name: type for name, x in arrays.items() if (type := type_of_array(x))}
        settings = {name: arrays[name] for name in fixed}
        translation = Translation(model, types, part.outputs, constants=settings)
        for node, fault in translation.faults:
            raise error(fault.rule, f"{node.op_type} node {node_label(node)!r}: {fault.message}")
        graph = translation.graph(keep_inputs=True)
        if part.varies and _host_us(graph) < _LEAST_US_TO_RECOMPILE:
            message = "its shapes depend on the data, and it is too light to compile for each"
            raise error(_TOO_LIGHT, message)
        layers = [name for node in model.nodes for name in (node.name, *node.output)]
        options = replace(
            options,
            images={name: image for name, image in options.images.items() if name in types},
            calibration=self._samples(values, graph, options),
            keep_float=_patterns_for(graph, options.keep_float, layers),
            keep_float32=_patterns_for(graph, options.keep_float32, layers),
        )
        try:
            return compile_with(graph, options, self._resources.dump_dir)
        except PassFailure as failure:
            raise error("internal", f"{failure} ({failure.__cause__!r}), a fault in irc") from None

    def _samples(self, values: Values, graph: Graph, options: Options) -> list[Values] | None:
        """Return this part's calibration inputs, from the samples that give it these shapes."""
        found = []
        for sample in map(dict, self._resources.samples):
            for stage in self._earlier:
                sample |= stage._run_on_cpu(sample)
            if all(np.shape(sample[name]) == values[name].shape for name in graph.inputs):
                found.append({name: sample[name] for name in graph.inputs})
        if self._resources.samples and not found and options.precision is Precision.INT8:
            shapes = ", ".join(f"{name} {list(values[name].shape)}" for name in graph.inputs)
            raise error("calibration-missing", f"no calibration sample gives the shapes {shapes}")
        return found or None


class SplitModel:
    """A model split into parts, which are found in its first successful run. It is thread-safe."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._planning = threading.Lock()
        self.stages: list[Stage] | None = None

    def run(self, values: Values, run_options: Any) -> None:
        """Add the results of every part to `values`, which holds the model's inputs."""
        if self.stages is None:
            with self._planning:
                if self.stages is None:
                    self.stages = self._first_run(values, run_options)
                    return
        for stage in self.stages:
            values |= stage.run(values, run_options)

    def _first_run(self, values: Values, run_options: Any) -> list[Stage]:
        resources, inputs, stages = self._resources, list(values), list[Stage]()
        while wanted := [name for name in resources.outputs if name not in values]:
            if isinstance(model := resources.model, IrcError):
                reasons = [model.diagnostics[0].message]
                part = Part(inputs, wanted, len(resources.cpu.model.graph.node), reasons, [], False)
            else:
                seen = resources.normalized(values)
                facts = {n: x if could_be_setting(x) else type_of_array(x) for n, x in seen.items()}
                key = resources.digest, facts
                part = resources.disk.note(key, Part, partial(next_part, model, inputs, seen))
            stages.append(Stage(resources, part, tuple(stages)))
            values |= stages[-1].run(values, run_options)
        return stages


def _host_us(graph: Graph) -> float:
    """The estimated time of the graph's arithmetic on the host, without the cost of each call."""
    times = [kernel_us(n.op, graph.types(n.inputs), n.type) for n in graph.computed_nodes()]
    return sum(times) - len(times) * host_us(0)


def _patterns_for(graph: Graph, patterns: Iterable[str], layers: Sequence[str]) -> frozenset[str]:
    """Return the layer patterns, without those that match only in other parts of the model."""
    own = [name for node in graph if node.operands for name in (node.origin, node.name)]

    def matches(pattern: str, names: Sequence[str]) -> bool:
        return pattern in names or any(fnmatchcase(name, pattern) for name in names)

    return frozenset(p for p in patterns if matches(p, own) or not matches(p, layers))
