"""Draws the headline ratios of the latest results. Each bar is how many times better Ferry is, so longer is better."""

import json
from html import escape
from pathlib import Path

from harness import RESULTS

# The result's name, its label, and whether less of it is better.
BARS = [
    ("GET 8 MiB, unverified, GiB/s", "KV get of 8 MiB, throughput", False),
    ("GET 8 MiB, verified, GiB/s", "the same, with checksums", False),
    ("GET 64 KiB, verified, requests/s", "KV get of 64 KiB, requests a second", False),
    ("GET 8 MiB over TLS, verified, CPU s/GiB", "KV get over TLS, less CPU", True),
    ("32 x 3 MiB with 1% of replies stalled, p99 ms", "KV get with stalls, lower p99", True),
]
ROW, LEFT, WIDTH = 28, 270, 330


def draw(path: Path) -> None:
    results = json.loads(RESULTS.read_text())
    rows = []
    for name, label, less_is_better in BARS:
        if result := results.get(name):
            ratio = result["ferry"] / result["peer"]
            rows.append((label, result["peer_name"], 1 / ratio if less_is_better else ratio))
    scale, height = WIDTH / max([2.0, *(ratio for _, _, ratio in rows)]), ROW * (len(rows) + 1) + 16
    shapes = []
    for index, (label, peer, ratio) in enumerate(rows):
        top, end = 12 + ROW * index, LEFT + ratio * scale
        shapes += [
            f'<text x="{LEFT - 10}" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{end - LEFT:.0f}" height="20" fill="#2a78b5"/>',
            f'<text x="{max(end, LEFT + scale) + 6:.0f}" y="{top + 15}">{ratio:.1f}x {escape(peer)}</text>',
        ]
    peer_x = f"{LEFT + scale:.0f}"
    shapes += [
        f'<path d="M{peer_x} 6V{height - 28}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{peer_x}" y="{height - 12}" text-anchor="middle">the peer</text>',
    ]
    size = f'width="{LEFT + WIDTH + 190}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    path.write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"]))
