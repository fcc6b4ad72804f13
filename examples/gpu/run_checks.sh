#!/bin/sh
# Checks Ferry on this machine's GPUs, from the folder that `make gpu-bundle` made. It needs no Rust and no network.
#
#   run_checks.sh [CHUNKS]
#
# CHUNKS goes to gpu_check. PYTHON names an interpreter that has PyTorch and cffi (python3), RAM_FOLDER a folder on
# tmpfs (/dev/shm), and DISK_FOLDER one on a disk (/var/tmp). The exit code is 1 if a check fails, or else 77 if one
# could not run, or else 0.
here=$(cd "$(dirname "$0")" && pwd)
export LD_LIBRARY_PATH="$here${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" FERRY_LIBRARY="$here/libferry.so.1"
result=0

check() {
  "$@"
  case $? in
    0) ;;
    77) [ $result = 1 ] || result=77 ;;
    *) result=1 ;;
  esac
}

check "$here/gpu_check" "$@"
# The second allocator maps its memory in pieces, with cuMemMap.
for expandable in False True; do
  check env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:$expandable "${PYTHON:-python3}" -B "$here/torch_check.py"
done
exit $result
