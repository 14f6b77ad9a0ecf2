"""Draws a bar chart as SVG that is legible on both light and dark pages."""

from xml.sax.saxutils import escape

_LABELS, _BARS, _ROW, _TOP = 140, 460, 22, 40


def bar_chart(title: str, ratios: dict[str, float]) -> str:
    """Return an SVG with a bar for each ratio, the longest first, and a reference line at 1."""
    scale, height = _BARS / max(ratios.values()), _TOP + _ROW * len(ratios) + 10
    marks = [f'<text x="10" y="22" font-weight="bold">{escape(title)}</text>']
    for row, (name, ratio) in enumerate(sorted(ratios.items(), key=lambda item: -item[1])):
        top, length = _TOP + row * _ROW, ratio * scale
        marks += [
            f'<text x="{_LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{length:.0f}" height="16" fill="#3b7dd8"/>',
            f'<text x="{_LABELS + length + 6:.0f}" y="{top + 13}">{ratio:.1f}</text>',
        ]
    marks.append(f'<path d="M{_LABELS + scale:.0f} {_TOP - 4}V{height - 10}" stroke="#222"/>')
    size = f'width="{_LABELS + _BARS + 60}" height="{height}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 13px sans-serif">',
            f'<rect {size} fill="#fff"/>',
            *marks,
            "</svg>\n",
        ]
    )
