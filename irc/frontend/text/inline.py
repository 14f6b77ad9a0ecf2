"""Builds the graph of a resolved module, inlining user-defined operators at each call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import networkx as nx

from irc.data.limits import MAX_NODES, check_node_count
from irc.diagnostics import Diagnostic, IrcError, listing
from irc.frontend.text.calls import Bound, Given
from irc.frontend.text.resolve import UNDEFINED, Body, Module, Step
from irc.ir.assembler import Assembler, warnings_of
from irc.ir.graph import Graph
from irc.ir.names import FreshNames
from irc.ops.moves import Identity
from irc.tensor import TensorType

Observer: TypeAlias = Callable[[Body, str, TensorType], None]


def inline(module: Module, observe: Observer | None = None) -> Graph:
    """Build the module's graph, or raise all of its errors together.

    `observe` is called with the type of each value at each expansion of a body, even if there are
    errors. The language server uses that for hovering.
    """
    sizes = _expanded_sizes(module)
    try:
        check_node_count(sizes[module.graph], module.graph.location)
    except IrcError as refusal:
        raise IrcError(*module.diagnostics, *refusal.diagnostics) from None
    return _Inliner(module, observe).run()


def _expanded_sizes(module: Module) -> dict[Body, int]:
    """Count the statements that each body inlines to. Recursive calls are reported and removed."""
    bodies = [module.graph, *module.operators]
    calls: nx.DiGraph[Body] = nx.DiGraph()
    calls.add_nodes_from(bodies)
    calls.add_edges_from((body, callee) for body in bodies for _, callee in _calls(body))
    for group in list(nx.strongly_connected_components(calls)):
        members = sorted(group, key=lambda body: (body.location.line, body.location.column))
        cycle = [
            (b, step, callee) for b in members for step, callee in _calls(b) if callee in group
        ]
        if cycle:
            others = [body.name for body in members[1:]]
            way = f", by way of {listing(others, 'and', most=5)}" if others else ""
            message = f"{members[0].name} uses itself{way}; operators are inlined, so none can"
            module.diagnostics.append(Diagnostic("recursion", message, cycle[0][1].location))
        for _, step, _ in cycle:
            step.callee = None
        calls.remove_edges_from((body, callee) for body, _, callee in cycle)
    sizes: dict[Body, int] = {}
    for body in reversed(list(nx.topological_sort(calls))):
        inner = sum(sizes[callee] + len(step.targets) - 1 for step, callee in _calls(body))
        sizes[body] = min(len(body.steps) + inner, MAX_NODES + 1)
    return sizes


def _calls(body: Body) -> Iterator[tuple[Step, Body]]:
    return ((step, step.callee) for step in body.steps if step.callee)


@dataclass
class _Scope:
    """The state of one inlined call of a user-defined operator, or of the graph itself."""

    body: Body
    names: dict[str, str]  # Maps the body's local names to their names in the graph.
    attributes: dict[str, Given | None] = field(default_factory=dict)
    call: Step | None = None  # The top-level statement whose inlining led to this scope.


class _Inliner:
    def __init__(self, module: Module, observe: Observer | None) -> None:
        self._graph, self._binder, self._observe = module.graph, module.binder, observe
        self._assembler = Assembler(module.graph.name)
        self._assembler.diagnostics += module.diagnostics
        self._warnings = module.warnings
        self._names = FreshNames(name for step in module.graph.steps for name in step.targets)

    def run(self) -> Graph:
        own = {name: name for step in self._graph.steps for name in step.targets}
        stack = [self._expand(_Scope(self._graph, own))]
        # An explicit stack is used, as deeply nested operators would overflow Python's.
        while stack:
            if inner := next(stack[-1], None):
                stack.append(self._expand(inner))
            else:
                stack.pop()
        return self._assembler.finish(self._graph.results)

    def _expand(self, scope: _Scope) -> Iterator[_Scope]:
        """Add a body's statements to the graph. Each nested call is yielded for `run` to expand."""
        for step in scope.body.steps:
            inputs = [name and scope.names.get(name, UNDEFINED) for name in step.inputs]
            targets = [self._name(scope, target) for target in step.targets]
            bound = step.bound
            if step.call:
                bound = self._binder.bind(step.call, scope.attributes)
                self._report(scope, bound.diagnostics)
            here = Step(targets, inputs, step.location, bound)
            if step.callee:
                yield from self._call(scope, here, step.callee)
            else:
                self._add(scope, here)
            actual = self._assembler.type_of(targets[0])
            if bound.declared and actual and actual != bound.declared:
                message = f"{step.targets[0]} is declared {bound.declared}, but it is {actual}"
                self._report(scope, [Diagnostic("type-mismatch", message, step.location)])
                self._assembler.poison(targets[0])
        if self._observe:
            for local, name in scope.names.items():
                if type := self._assembler.type_of(name):
                    self._observe(scope.body, local, type)

    def _call(self, scope: _Scope, step: Step, body: Body) -> Iterator[_Scope]:
        names = {r: name or UNDEFINED for r, name in zip(body.inputs, step.inputs, strict=True)}
        for result, target in zip(body.results, step.targets, strict=True):
            names.setdefault(result, target)
        inner = _Scope(body, names, call=scope.call or step)
        found: list[Diagnostic] = []
        # A default may refer to an earlier attribute, so they are evaluated in order.
        for key, (word, default) in body.defaults.items():
            inner.attributes[key] = (
                step.bound.attributes[key]
                if key in step.bound.attributes
                else self._binder.given(default, word, inner.attributes, found)
            )
        self._report(inner, found)
        yield inner
        for result, target in zip(body.results, step.targets, strict=True):
            # The body returns one of its inputs, or one value twice, so the target needs an
            # Identity.
            if names[result] != target:
                self._add(inner, Step([target], [names[result]], step.location, Bound(Identity())))

    def _name(self, scope: _Scope, local: str) -> str:
        if local not in scope.names and scope.call:
            scope.names[local] = self._names.take(f"{scope.call.targets[0]}_{local}")
        return scope.names[local]

    def _add(self, scope: _Scope, step: Step) -> None:
        origin = scope.call.targets[0] if scope.call else None
        name, bound = step.targets[0], step.bound
        found = self._assembler.add(
            name, bound.op, step.inputs, step.location, origin, bound.declared
        )
        found = found or warnings_of(self._assembler.graph, name)
        self._report(scope, list(map(bound.placed, found)))

    def _report(self, scope: _Scope, found: list[Diagnostic]) -> None:
        note = ""
        if scope.call:
            note = f" (in {scope.body.name}, used from line {scope.call.location.line})"
        for each in found:
            kept = self._warnings if each.severity == "warning" else self._assembler.diagnostics
            kept.append(replace(each, message=each.message + note))
