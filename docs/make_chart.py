"""Draws speed.svg from results.json, which `python -m anymask bench all --backward --json docs/results.json` writes."""

import json
import sys
from pathlib import Path
from typing import Any

ROWS = [
    "causal-d128-16k",
    "documents-long",
    "window-and-sinks",
    "shared-prompt",
    "text-and-images",
    "blocks-64",
    "video",
]
LABELS, PANEL, TOP, PITCH, BAR = 130, 330, 62, 36, 13  # pixels
LARGEST = 1150  # TFLOP/s across a panel
COLOURS = {"anymask": "#1f6feb", "the fastest peer": "#8c959f"}


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{more}>{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR}" fill="{colour}"/>'


def panel(rows: list[dict[str, Any]], direction: str, work: float, left: int) -> list[str]:
    shapes = [text(left, TOP - 10, direction.capitalize(), ' font-weight="bold"')]
    for n, row in enumerate(rows):
        times = dict(row[f"{direction}_us"])
        ours, peer = times.pop("anymask"), min(times, key=times.__getitem__)
        for place, (us, colour) in enumerate(zip((ours, times[peer]), COLOURS.values(), strict=True)):
            rate, y = 1e3 * work * row["gflop"] / us, TOP + n * PITCH + place * (BAR + 1)
            width = rate / LARGEST * PANEL
            shapes += [
                bar(left, y, width, colour),
                text(left + width + 4, y + BAR - 2, f"{rate:.0f} {peer * place}".strip()),
            ]
    return shapes


def main() -> None:
    here = Path(__file__).parent
    results = json.loads((here / "results.json").read_text())
    rows = [next(row for row in results["rows"] if row["name"] == name) for name in ROWS]
    shapes = [
        '<rect width="100%" height="100%" fill="white"/>',
        text(8, 22, f"TFLOP/s over visible pairs, {results['on']}"),
    ]
    for n, (name, colour) in enumerate(COLOURS.items()):
        shapes += [bar(LABELS + PANEL + 90 * n, 11, BAR, colour), text(LABELS + PANEL + 90 * n + BAR + 4, 22, name)]
    shapes += [text(LABELS - 8, TOP + n * PITCH + 18, name, ' text-anchor="end"') for n, name in enumerate(ROWS)]
    shapes += panel(rows, "forward", 1, LABELS) + panel(rows, "backward", 2.5, LABELS + PANEL)
    size = f'width="{LABELS + 2 * PANEL}" height="{TOP + PITCH * len(rows)}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        *shapes,
        "</svg>",
    ]
    (Path(sys.argv[1]) if len(sys.argv) > 1 else here / "speed.svg").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
