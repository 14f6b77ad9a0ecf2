"""Names that a page or a DOT file would take for something other than text."""

import numpy as np

import irc

# Each name, and how it is shown.
AWKWARD_NAMES = {
    "<script>alert(1)</script>": "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>': '"><img src=x onerror=alert(1)>',
    "</script></svg><!--": "</script></svg><!--",
    "it's \\N \\\" &amp; \\": "it's \\N \\\" &amp; \\",
    "a\x00\x1b[2J\n\u202eb": "a\\u{0}\\u{1b}[2J\\u{a}\\u{202e}b",
    "${x} {0} %s 层": "${x} {0} %s 层",
}


def awkward_graph(name):
    """A graph of that name, in which a convolution and the input have it too."""
    b = irc.Builder(name)
    x = b.input(name + "x", "float32", [1, 16, 8, 8], "NCHW")
    w = b.const("w", np.ones((16, 16, 1, 1), np.float32), "NCHW")
    y = b.add(irc.ops.Conv2D(strides=[1, 1, 1, 1], pads=[0], data_format="NCHW"), x, w, name=name)
    return b.build(y)
