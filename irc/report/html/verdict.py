"""The banner at the top of the report that gives the result of `irc run --verify`."""

from collections.abc import Mapping
from typing import Any

from irc.report.html.markup import Markup, tag

Verification = Mapping[str, Any]  # The "verification" object of `irc run --verify --json`.
_LISTED_OUTPUTS = 8


def verdict(found: Verification) -> Markup:
    outputs = sorted(found["outputs"].items(), key=lambda output: output[1]["passed"])
    items = [_output(name, output) for name, output in outputs[:_LISTED_OUTPUTS]]
    if len(outputs) > len(items):
        items.append(tag("li", f"And {len(outputs) - len(items):,} more; the failed come first."))
    word = "passed" if found["passed"] else "failed"
    return tag(
        "div",
        tag("b", f"Verification {word}"),
        tag("ul", *items),
        tag("p", found["departure"]) if found["departure"] else "",
        id="verdict",
        class_=f"panel {word}",
    )


def _output(name: str, output: Mapping[str, Any]) -> Markup:
    error, tolerance = output["error"], output["tolerance"]
    if error is None:  # There is no relative error, as when the shapes or the NaNs differ.
        measured = "does not match the reference"
    else:
        measured = f"has a relative L2 error of {error * 100:.3g}%" if error else "is exact"
    allowed = f"{tolerance * 100:.3g}%" + ("" if tolerance else " (it must be exact)")
    detail = f"; {output['detail']}" if output["detail"] else ""
    side = "within" if output["passed"] else "beyond"
    text = f" {measured}, {side} the tolerance of {allowed}{detail}"
    return tag("li", tag("span", name, class_="name"), text)
