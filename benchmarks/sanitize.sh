#!/usr/bin/env bash
# Run every NVIDIA kernel family under compute-sanitizer. Needs a GPU, pytest and pytest-xdist.
set -euo pipefail
cd "$(dirname "$0")/.."

tests=(python -m pytest -q tests/faults/test_gpu_bounds.py)
"${tests[@]}" -n auto --maxprocesses=8 # compiles, which is slow under the sanitizer

# Torch's allocator would hide an overrun inside one of its own large blocks.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
for tool in memcheck racecheck; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=native_ "${tests[@]}" &
done
wait -n && wait -n
