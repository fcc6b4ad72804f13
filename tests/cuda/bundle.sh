#!/bin/sh
# bundle.sh BUILD OUT: gathers the GPU checks of a CMake build in one folder, which can be copied to another machine.
set -eu
root=$(dirname "$0")/../.. build=$1 out=$2
mkdir -p "$out"
strip --strip-debug -o "$out/libferry.so.1" "$build/lib/libferry.so.1"
strip --strip-debug -o "$out/libferry_python.so" "$build/lib/libferry_python.so"
strip -o "$out/gpu_check" "$build/examples/gpu_check"
cp "$root/examples/gpu/run_checks.sh" "$root/examples/gpu/torch_check.py" "$out"
mkdir -p "$out/ferry/include"
cp "$root"/python/ferry/*.py "$out/ferry"
cp "$root/include/ferry.h" "$out/ferry/include"
echo "$out has $(du -sm "$out" | cut -f1) MiB. Copy it to a machine with a GPU, and there run its run_checks.sh."
