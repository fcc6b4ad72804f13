"""Prints the folder of NVIDIA's cuda.h for a major version, after installing it from its wheel."""

import sys

from support import tools

WHEELS = {"12": "nvidia-cuda-runtime-cu12==12.9.79", "13": "nvidia-cuda-runtime==13.0.96"}

if __name__ == "__main__":
    major = sys.argv[1]
    (header,) = tools.pip(f"cuda-{major}-headers", "--no-deps", WHEELS[major]).rglob("cuda.h")
    print(header.parent)
