"""Every operator, declared once. `irc.ops.Conv3D(strides=...)` is what `Builder.add` takes."""

from irc.ops.conv import Conv2D, Conv3D
from irc.ops.moves import Cast, Identity, Reshape, Transpose
from irc.ops.sources import Const

__all__ = ["Cast", "Const", "Conv2D", "Conv3D", "Identity", "Reshape", "Transpose"]
