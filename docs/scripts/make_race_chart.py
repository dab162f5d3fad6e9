"""Draws race.svg from the first table of performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1]
ROW = re.compile(r"^\| `(\w+)`: [^|]+\|[^|]+\|[^|]+\| ([^|]+) \| ([\d.]+)x \|", re.MULTILINE)
LEFT, PIXELS_FOR_ONE, LINE = 80, 40, 26


def bar(index: int, name: str, peer: str, gain: float) -> str:
    y, end = index * LINE + 8, LEFT + round(gain * PIXELS_FOR_ONE)
    return (
        f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{name}</text>'
        f'<rect x="{LEFT}" y="{y}" width="{end - LEFT}" height="18" fill="#3b82c4"/>'
        f'<text x="{end + 6}" y="{y + 13}">{gain}x {peer}</text>'
    )


def main() -> None:
    rows = ROW.findall((DOCS / "performance.md").read_text())
    rows.sort(key=lambda row: -float(row[2]))
    bottom, even = len(rows) * LINE + 8, LEFT + PIXELS_FOR_ONE
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {bottom + 22}" width="720" '
        'font-family="sans-serif" font-size="13" fill="#808080">',
        *(bar(index, name, peer, float(gain)) for index, (name, peer, gain) in enumerate(rows)),
        f'<path d="M{even} 2V{bottom}" stroke="#808080" stroke-dasharray="3 3"/>',
        f'<text x="{even}" y="{bottom + 14}" text-anchor="middle">as fast as the peer</text>',
        "</svg>\n",
    ]
    (DOCS / "images" / "race.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
