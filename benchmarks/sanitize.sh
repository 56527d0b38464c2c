#!/usr/bin/env bash
# Run every NVIDIA kernel family under compute-sanitizer. Needs a GPU, pytest and pytest-xdist.
set -euo pipefail
cd "$(dirname "$0")/.."

tests=(python -m pytest -q tests/faults/test_gpu_bounds.py)
tests+=(tests/norm/test_batch_norm.py::test_{a_gradient_in_another_layout,a_channels_last_group_norm})
tests+=(tests/norm/test_batch_norm.py::test_sync_batch_norms_ops_add_up_to_batch_norm)
"${tests[@]}" -n auto --maxprocesses=8 # compiles, which is slow under the sanitizer

# Torch's allocator would hide an overrun inside one of its own large blocks.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
for tool in memcheck racecheck; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=native_ "${tests[@]}" &
done
wait -n && wait -n
