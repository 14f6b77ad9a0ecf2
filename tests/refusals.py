"""What irc says when it refuses something."""

import pytest

import irc


def refusal(function, *arguments, **named):
    """The diagnostics of a call that must fail."""
    with pytest.raises(irc.IrcError) as raised:
        function(*arguments, **named)
    return raised.value.diagnostics


def rules(function, *arguments, **named):
    return [diagnostic.rule for diagnostic in refusal(function, *arguments, **named)]
