"""Draws the headline ratios of the latest results. Each bar is how many times better Ferry is, so longer is better."""

import fnmatch
import json
import math
from html import escape
from pathlib import Path

from harness import RESULTS

# A pattern for the result's name, its label, its peer's, and whether less of it is better.
BARS = [
    ("first token after a restart, *, cold, ms", "First token after llama-server restarts", "the stock server", True),
    ("vLLM, a hit of 256 MiB *", "A hit from RAM into vLLM's blocks", "vLLM's offloading", True),
    ("Agents, 8,000 blocks, recomputed, *", "Fewer tokens recomputed, compressed", "an LRU", True),
    ("RAM put into a full cache, 8 MiB, *", "KV put to RAM, 8 MiB", "LMCache", False),
    ("RAM get, 8 MiB, GiB/s", "KV get from RAM, 8 MiB", "LMCache", False),
    ("GET 8 MiB, verified, GiB/s", "KV get from S3, 8 MiB", "aws-c-s3", False),
    ("Load 1 GiB of safetensors at 50 MB/s *, GiB/s", "Loading tensors from S3", "Run:ai Model Streamer", False),
    ("64 in flight, calls/s", "Message queue, calls a second", "LMCache", False),
]
ROW, LEFT, WIDTH = 28, 270, 330


def draw(path: Path) -> None:
    results, rows = json.loads(RESULTS.read_text()), []
    for pattern, label, peer, less_is_better in BARS:
        for name in fnmatch.filter(results, pattern):
            ratio = results[name]["ferry"] / results[name]["peer"]
            rows.append((label, peer, 1 / ratio if less_is_better else ratio))
    # The scale is logarithmic, and starts at half the peer.
    scale, height = WIDTH / math.log2(2 * max([2.0, *(ratio for _, _, ratio in rows)])), ROW * (len(rows) + 1) + 16
    shapes = []
    for index, (label, peer, ratio) in enumerate(rows):
        top, end = 12 + ROW * index, LEFT + max(0, math.log2(2 * ratio)) * scale
        shapes += [
            f'<text x="{LEFT - 10}" y="{top + 15}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{end - LEFT:.0f}" height="20" fill="#2a78b5"/>',
            f'<text x="{max(end, LEFT + scale) + 6:.0f}" y="{top + 15}">{ratio:.1f}x {escape(peer)}</text>',
        ]
    peer_x = f"{LEFT + scale:.0f}"
    shapes += [
        f'<path d="M{peer_x} 6V{height - 28}" stroke="#222" stroke-dasharray="3"/>',
        f'<text x="{peer_x}" y="{height - 12}" text-anchor="middle">the peer (log scale)</text>',
    ]
    size = f'width="{LEFT + WIDTH + 190}" height="{height}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    path.write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"]))
