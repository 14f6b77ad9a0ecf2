"""The `Op` base class, and the decorators that declare operators and their constraints."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from string import Template
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar, get_type_hints

import numpy as np

from irc.diagnostics import (
    Diagnostic,
    IrcError,
    caller_location,
    listing,
    nearest,
)
from irc.ops.values import Kind, kind_of, plain
from irc.ops.wording import broken_rule, filled_in, unknown_attribute, wrong_value
from irc.tensor import Array, Tensor, TensorType

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda decorated: decorated


Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Check = TypeVar("Check", bound=Callable[..., object])
OpClass = TypeVar("OpClass", bound="type[Op]")

OPERATORS: dict[str, type[Op]] = {}


class Unreadable(Exception):
    """Raised to skip a constraint that reads a value which an earlier error invalidated."""


@dataclass(frozen=True)
class Constraint:
    """A named validity rule of an operator, as `constraint` declares it."""

    rule: str
    sentence: str
    check: Callable[..., object]
    otherwise: str
    inputs: tuple[str, ...] = ()  # The inputs whose types `check` takes.
    needs: tuple[str, ...] = ()

    def violation(self, op: Op, types: Mapping[str, Any]) -> Any:
        """Describe how `op` and its input types break the rule, or return a false value."""
        result = self.check(op, *[types[name] for name in self.inputs])
        if not self.otherwise:
            return result
        return not result and filled_in(self.otherwise, op, types)


@dataclass(frozen=True)
class Signature:
    """The names of an operator's inputs, taken from the parameters of its `infer` method."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    variadic: str | None

    @staticmethod
    def of(function: Callable[..., object]) -> Signature:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        fixed = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return Signature(
            required=tuple(p.name for p in fixed if p.default is p.empty),
            optional=tuple(p.name for p in fixed if p.default is not p.empty),
            variadic=next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return self.required + self.optional

    def bind(self, types: Sequence[object]) -> dict[str, Any]:
        bound: dict[str, Any] = dict.fromkeys(self.optional)
        bound.update(zip(self.names, types, strict=False))
        if self.variadic:
            bound[self.variadic] = tuple(types[len(self.names) :])
        return bound

    def mismatch(self, types: Sequence[object]) -> str | None:
        bound = self.bind(types)
        if missing := [name for name in self.required if bound.get(name) is None]:
            return f"needs the input {' and '.join(missing)}"
        if self.variadic and not bound[self.variadic]:
            return "needs at least one input"
        if self.variadic and any(type is None for type in bound[self.variadic]):
            return "cannot have an input left out"
        if not self.variadic and len(types) > len(self.names):
            return f"takes the inputs ({', '.join(self.names)}), but was given {len(types)}"
        return None


class Op:
    """An operator with values for its attributes. Subclasses are declared with `@operator`."""

    name: ClassVar[str]
    signature: ClassVar[Signature]
    constraints: ClassVar[tuple[Constraint, ...]]
    # Whether the operator's own constraints report an invalid dim or rank in an input's type.
    judges_malformed_types: ClassVar[bool] = False
    # The names of the attributes passed to the constructor.
    written: ClassVar[tuple[str, ...]] = ()
    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(self) is type(other) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> object:
        """The attributes as JSON values, among which one NaN equals another."""
        given = self.attributes()
        return self.name, *given, *map(plain, given.values())

    @classmethod
    def terms(cls) -> Mapping[str, object]:
        """Return the values of the `$name` placeholders in the constraints' docstrings."""
        return {}

    @classmethod
    @functools.cache
    def kinds(cls) -> dict[str, Kind]:
        """Return the `Kind` of each attribute, by name."""
        hints = get_type_hints(cls)
        return {field.name: kind_of(hints[field.name]) for field in dataclasses.fields(cls)}

    def infer(self, *inputs: Any, **named: Any) -> TensorType:
        """Return the result's type, given input `TensorType`s that meet every constraint."""
        raise NotImplementedError

    def reference(self, *inputs: Any, **named: Any) -> Array:
        """Compute the result in numpy from input `Tensor`s. `evaluate` rounds it afterwards."""
        raise NotImplementedError

    def attributes(self) -> dict[str, Any]:
        """Return the attributes whose values differ from their defaults."""
        own, fields = vars(self), self.__dataclass_fields__.items()
        return {
            name: own[name] for name, field in fields if name in own and own[name] != field.default
        }

    def violations(self, types: Sequence[TensorType | None]) -> list[Diagnostic]:
        """Return a diagnostic, with no location, for each constraint that `types` violate."""
        if mismatch := self.signature.mismatch(types):
            return [Diagnostic("input-count", f"{self.name} {mismatch}")]
        bound = self.signature.bind(types)
        unmet: set[str] = set()
        diagnostics = []
        for rule in self.constraints:
            if unmet and not unmet.isdisjoint(rule.needs):
                unmet.add(rule.rule)
                continue
            try:
                if violation := rule.violation(self, bound):
                    unmet.add(rule.rule)
                    fields = self.__dataclass_fields__
                    diagnostics.append(
                        broken_rule(rule.rule, rule.sentence, violation, fields, bound)
                    )
            except Unreadable:
                unmet.add(rule.rule)
        return diagnostics

    def warnings(self, *types: Any) -> Iterable[Diagnostic]:
        """Report what is legal but probably a mistake, given types that meet every constraint."""
        return ()

    def result_type(self, types: Sequence[TensorType | None]) -> TensorType:
        """Return the result's type, or raise if the input types break a constraint."""
        # Types are cached, because most nodes pass through a pass unchanged and many are alike.
        # Constants are not cached, as the cache would keep their weights alive.
        return (_cached_type if types else _checked_type)(self, *types)

    def evaluate(self, operands: Sequence[Tensor | None]) -> Tensor:
        """Run `reference`, and round its result to the result's dtype if necessary."""
        result = self.result_type([tensor.type if tensor else None for tensor in operands])
        if result.size == 0:
            return Tensor(result, np.zeros(result.shape, result.dtype.numpy))
        with np.errstate(all="ignore"):
            values = np.asarray(self.reference(*operands))
        stored = values if values.dtype == result.dtype.numpy else result.dtype.narrow(values)
        assert stored.shape == result.shape, f"{self} computed {stored.shape}, not {result}"
        return Tensor(result, stored)


def _checked_type(op: Op, *types: TensorType | None) -> TensorType:
    if diagnostics := op.violations(types):
        raise IrcError(*diagnostics)
    return op.infer(*types)


_cached_type = functools.lru_cache(maxsize=4096)(_checked_type)


def constraint(
    rule: str, needs: Sequence[str] = (), otherwise: str = ""
) -> Callable[[Check], Check]:
    """Declare a method as the constraint `rule`. Its docstring begins the error message.

    The method says whether the rule holds, and `otherwise` ends the message, with inputs and
    attributes in braces: "axis is {axis} and x is {x}". If the description must be computed, leave
    `otherwise` out. The method then returns that description, or a false value if the rule holds.

    The check is skipped if any of the constraints named in `needs` has failed.
    """

    def mark(check: Check) -> Check:
        inputs = tuple(inspect.signature(check).parameters)[1:]
        sentence = " ".join((check.__doc__ or "").split())
        vars(check)["constraint"] = Constraint(rule, sentence, check, otherwise, inputs, (*needs,))
        return check

    return mark


def choice(rule: str, *words: str, default: str | None) -> Any:
    """Declare a string attribute, with the constraint `rule` that it is one of `words`."""
    return dataclasses.field(default=default, metadata={"rule": rule, "words": words})


def _choice_constraint(field: dataclasses.Field[Any]) -> Constraint:
    words = field.metadata["words"]

    def holds(op: Op) -> bool:
        return getattr(op, field.name) in (*words, field.default)

    subject = field.name if field.default else f"{field.name}, if it is set,"
    sentence = f"{subject} must be {listing(map(json.dumps, words))}."
    return Constraint(field.metadata["rule"], sentence, holds, f'it is "{{{field.name}}}"')


@dataclass_transform(frozen_default=True, kw_only_default=True)
def attributes(cls: OpClass) -> OpClass:
    """Declare a base class whose attributes and constraints several operators share."""
    dataclass(frozen=True, kw_only=True, eq=False)(cls)
    return cls


@dataclass_transform(frozen_default=True, kw_only_default=True)
def operator(cls: OpClass) -> OpClass:
    """Declare and register an operator. Those under `irc.ops.npu` are named `npu.Name`."""
    cls = attributes(cls)
    prefix = "npu." if cls.__module__.startswith("irc.ops.npu") else ""
    cls.name = prefix + cls.__name__
    cls.signature = Signature.of(cls.infer)
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    choices = (_choice_constraint(field) for field in dataclasses.fields(cls) if field.metadata)
    methods = (
        dataclasses.replace(rule, sentence=Template(rule.sentence).safe_substitute(cls.terms()))
        for member in members.values()
        if (rule := getattr(member, "constraint", None))
    )
    cls.constraints = (*choices, *methods)
    setattr(cls, "__init__", _checking(cls.__init__))  # noqa: B010
    OPERATORS[cls.name] = cls
    return cls


def _checking(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wrap a dataclass's `__init__` so that it converts attributes and raises `IrcError`s."""

    @functools.wraps(initialize)
    def checked(self: Op, /, *positional: object, **given: Any) -> None:
        found = sort_attributes(type(self), given)
        errors = list(found.errors.values())
        if positional:
            message = f"{self.name} takes attributes, by name; its inputs go to Builder.add"
            errors = [Diagnostic("unknown-attribute", message)]
        if errors:
            raise IrcError(*errors).at(caller_location(within=2))
        initialize(self, **found.values)
        vars(self)["written"] = tuple(given)

    return checked


@dataclass
class Attributes:
    """The attributes given to an operator, split into converted values and errors."""

    values: dict[str, Any]
    errors: dict[str, Diagnostic]  # The key is the attribute's name as the user wrote it.
    poisoned: set[str]  # The attributes that have no usable value because of those errors.


def sort_attributes(cls: type[Op], given: Mapping[str, Any]) -> Attributes:
    """Convert the attribute values given to an operator, with a diagnostic for each bad one."""
    kinds, fields, inputs = cls.kinds(), cls.__dataclass_fields__, cls.signature.names
    found = Attributes({}, {}, set())
    for name, value in given.items():
        if name not in kinds:
            found.errors[name] = unknown_attribute(cls.name, name, kinds, inputs)
            absent = [other for other in (*kinds, *inputs) if other not in given]
            found.poisoned.add(nearest(name, absent) or name)
            continue
        try:
            is_default = value is fields[name].default
            found.values[name] = value if is_default else kinds[name].convert(value)
        except (ValueError, OverflowError) as failure:
            found.errors[name] = wrong_value(name, value, kinds[name], failure)
            found.poisoned.add(name)
    for name, kind in kinds.items():
        if name not in given and fields[name].default is MISSING and name not in found.poisoned:
            message = f"{cls.name} needs the attribute {name}: {kind.description}"
            found.errors[name] = Diagnostic("missing-attribute", message)
            found.poisoned.add(name)
    return found
