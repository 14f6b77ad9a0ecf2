"""Builds the error messages for a violated constraint, and for an attribute that is wrong."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from irc.diagnostics import Diagnostic, listing, suggestion
from irc.ops.values import Kind, shown

# Matches a rule's sentence that is too complex to be continued with ", but ...".
_COMPOUND_SENTENCE = re.compile(r"[;:.] |\bbut\b")
_ORDINARY_OPENING = re.compile(r"(the|they|there|it|its|one|neither)\b")


def broken_rule(
    rule: str, sentence: str, finding: str, attributes: Collection[str], inputs: Collection[str]
) -> Diagnostic:
    """Combine a constraint's `sentence` and the check's `finding` into one diagnostic.

    For example, "groups must be at least 1." and "it is 0" give "groups must be at least 1, but it
    is 0.", with the attribute `groups` as the diagnostic's subject.
    """
    # Rules about an input start with its name, as x-dtype and bias-shape do.
    is_about_an_input = rule.split("-")[0] in inputs
    subjects = () if is_about_an_input else _subjects(rule, sentence, finding, attributes)
    if not (_COMPOUND_SENTENCE.search(sentence) or " but " in finding):
        message = f"{sentence.removesuffix('.')}, but {finding}."
    elif subjects and finding.startswith("it "):
        message = f"{sentence} {subjects[0]}{finding.removeprefix('it')}."
    else:
        message = f"{sentence} {_capitalized(finding)}."
    return Diagnostic(rule, message, subjects=subjects)


def filled_in(template: str, op: object, types: Mapping[str, Any]) -> str:
    """Fill in the inputs and the attributes that `template` names. A tuple is shown as a list."""
    named = {n: types[n] if n in types else getattr(op, n) for n in re.findall(r"{(\w+)", template)}
    return template.format_map({n: list(x) if type(x) is tuple else x for n, x in named.items()})


def _subjects(
    rule: str, sentence: str, finding: str, attributes: Collection[str]
) -> tuple[str, ...]:
    """Guess which attributes are at fault: those that `finding` names, then those in the rule."""
    words = [
        *re.findall(r"(\w+) (?:is|has)\b", finding),
        *(name for name in attributes if f"-{rule}".endswith(f"-{name.replace('_', '-')}")),
        rule.split("-")[0],
        *re.findall(r"\w+", sentence),
    ]
    return tuple(word for word in dict.fromkeys(words) if word in attributes)


def _capitalized(clause: str) -> str:
    """Capitalize a clause, unless it starts with an identifier such as `x` or `pads`."""
    return clause[0].upper() + clause[1:] if _ORDINARY_OPENING.match(clause) else clause


def unknown_attribute(
    operator: str, name: str, attributes: Collection[str], inputs: Collection[str]
) -> Diagnostic:
    hint = suggestion(name, [*attributes, *inputs]) or f"; it has {listing(attributes, 'and')}"
    if name in inputs:
        hint = f"; {name} is an input, which takes a tensor"
    return Diagnostic("unknown-attribute", f"{operator} has no attribute named {name}{hint}")


def wrong_value(name: str, value: Any, kind: Kind, failure: Exception) -> Diagnostic:
    if isinstance(failure, OverflowError):
        return Diagnostic("int64-overflow", f"{name} holds a number that does not fit in 64 bits")
    hint = suggestion(value, kind.spellings) if isinstance(value, str) else ""
    message = f"{name} must be {kind.description}, not {shown(value)}{hint}"
    return Diagnostic("attribute-type", message)
