"""Draws decode rates by workload as an SVG bar chart.

python benchmarks/chart.py RACE.json TITLE NAME=LABEL ... > docs/decode.svg

RACE.json maps each workload to each set-up's NAME, and that to its "decode" tokens a second.
"""

import json
import sys
from html import escape
from pathlib import Path

COLOURS = ("#d9a456", "#9aa3ad", "#56a0d9", "#14508c")
WIDTH, HEIGHT, TOP, BASE, MARGIN = 760, 290, 76, 258, 20


def text(x, y, content, size=12, anchor="middle"):
    return f'<text x="{x:.0f}" y="{y:.0f}" font-size="{size}" text-anchor="{anchor}">{escape(content)}</text>'


def box(x, y, width, height, colour):
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{height:.0f}" fill="{colour}"/>'


def main(file, title, *named):
    results, labels = json.loads(Path(file).read_text()), dict(pair.split("=", 1) for pair in named)
    fastest = max(rates[name]["decode"] for rates in results.values() for name in labels)
    slot = (WIDTH - 2 * MARGIN) / len(results)
    bar = slot / (len(labels) + 0.7)
    parts = [box(0, 0, WIDTH, HEIGHT, "white"), text(MARGIN, 26, title, 15, "start")]
    for index, (name, label) in enumerate(labels.items()):
        key = MARGIN + 170 * index
        parts += [box(key, 40, 12, 12, COLOURS[index]), text(key + 18, 50, label, anchor="start")]
        for column, rates in enumerate(results.values()):
            rate, x = rates[name]["decode"], MARGIN + column * slot + (index + 0.35) * bar
            height = round((BASE - TOP) * rate / fastest)
            parts.append(box(x, BASE - height, bar - 2, height, COLOURS[index]))
            parts.append(text(x + bar / 2 - 1, BASE - height - 4, f"{rate:.0f}", 11))
    parts += [text(MARGIN + (column + 0.5) * slot, BASE + 18, name) for column, name in enumerate(results)]
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif">')
    print(*parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
