"""Writes images/report.png: `python -m docs.generate_report_picture`. It needs chromium on PATH."""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image

import irc
from irc.report.html import render
from tests.report.html.browser import CHROMIUM, chromium
from tests.report.html.pages import compiled

DOCS = Path(__file__).resolve().parent
WIDTH, SCALE = 1240, 1.5


def main() -> None:
    if not CHROMIUM:
        sys.exit("chromium is not on PATH")
    graph = irc.load(DOCS.parent / "examples/r3d_18_trunk.ir")
    with tempfile.TemporaryDirectory() as folder, chromium() as tab:
        page = Path(folder, "report.html")
        page.write_text(render(*compiled(graph, cores=3)), encoding="utf-8")
        tab.open(page, WIDTH)
        down_to_the_table = tab.evaluate('document.getElementById("layers").offsetTop')
        tab.open(page, WIDTH, down_to_the_table, scale=SCALE)
        picture = Image.open(io.BytesIO(tab.screenshot())).convert("RGB")
    picture.quantize(dither=Image.Dither.NONE).save(DOCS / "images/report.png", optimize=True)


if __name__ == "__main__":
    main()
