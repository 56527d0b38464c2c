// For ops that every program calls all the time: the calls that need not even be looked up.
//
// One passes only if it is between plain floating-point tensors on one device, has a large result,
// and has a broadcast, a stride or a cast. On the others aten is near the floor, or we cannot help.
// For an op that takes numbers, one may stand for the second tensor.

#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <atomic>

#include "call.h"

namespace gate {

inline void count(uint64_t* counter) {
  std::atomic_ref(*counter).fetch_add(1, std::memory_order_relaxed);
}

// For the calls that are declined at once. A locked add would wait for its cold line and for every
// store before it. Threads that race here may lose a count.
inline void count_roughly(uint64_t* counter) {
  const std::atomic_ref total(*counter);
  total.store(total.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

class Screen {
 public:
  void set(uint64_t* tally, int64_t elements, bool downcasts, bool numbers, bool on) {
    counter = tally, stops_downcasts = downcasts, takes_numbers = numbers, is_on = on, smallest = elements;
  }

  // The commonest of the calls that `stops` does. Every op shares this code, which keeps it cached.
  [[gnu::hot, gnu::noinline, gnu::flatten]] bool stops_at_once(const at::Tensor& a, const at::Tensor& b) {
    if (!is_set()) return false;
    const int64_t elements = broadcast_elements(a, b);
    if (is_large(elements)) [[unlikely]] {
      if (a.dtype() != b.dtype() || !is_whole(a, elements) || !is_whole(b, elements)) return false;
    }
    return verdict(false);
  }

  [[gnu::hot, gnu::noinline, gnu::flatten]] bool stops_at_once(const at::ITensorListRef& list) {
    if (!is_set() || !list.isUnboxed()) [[unlikely]] return false;
    int64_t elements = 0;
    for (const at::Tensor& tensor : list.toUnboxed()) elements += tensor.numel();
    return !is_large(elements) && verdict(false);
  }

  bool stops(const at::Tensor& a, const at::Tensor& b) {
    return is_set() && verdict(is_on && a.defined() && b.defined() && passes(a, b));
  }

  bool stops(const at::ITensorListRef& list) { return is_set() && verdict(is_on && passes(list)); }

  bool stops_boxed(c10::ArrayRef<c10::IValue> arguments) {
    if (!is_set() || arguments.size() < 2) return false;
    if (arguments[0].isTensorList()) return stops(arguments[0].toTensorList());
    return arguments[0].isTensor() && arguments[1].isTensor() && stops(arguments[0].toTensor(), arguments[1].toTensor());
  }

 private:
  std::atomic<int64_t> smallest{0};
  std::atomic<bool> is_on{false}, stops_downcasts{false}, takes_numbers{false};
  std::atomic<uint64_t*> counter{nullptr};

  bool is_set() const { return smallest.load(std::memory_order_acquire) != 0; }
  bool is_large(int64_t elements) const { return elements >= smallest; }

  bool verdict(bool passed) {
    if (!passed) count_roughly(counter);
    return !passed;
  }

  static bool is_whole(const at::Tensor& tensor, int64_t elements) {
    return tensor.numel() == elements && tensor.is_contiguous();
  }

  [[gnu::noinline, gnu::flatten]] bool passes(const at::Tensor& a, const at::Tensor& b) const {
    const int64_t elements = broadcast_elements(a, b);
    if (!is_large(elements)) return false;
    if (is_number(b)) return takes_numbers && is_plain(a, a.device()) && !a.is_non_overlapping_and_dense();
    if (!is_plain(a, b.device()) || !is_plain(b, a.device())) return false;
    if (a.numel() != elements || b.numel() != elements) return true;
    const bool is_downcast = a.itemsize() == 2 && b.scalar_type() == at::kFloat;
    if (a.dtype() != b.dtype() && !(is_downcast && stops_downcasts)) return true;
    if (a.is_contiguous() && b.is_contiguous()) return false;
    if (!a.is_non_overlapping_and_dense()) return true;
    for (int64_t back = 1; back <= std::min(a.dim(), b.dim()); ++back) {
      if (a.size(-back) != 1 && a.stride(-back) != b.stride(-back)) return true;
    }
    return false;
  }

  [[gnu::noinline, gnu::flatten]] bool passes(const at::ITensorListRef& list) const {
    int64_t elements = 0;
    for (const at::Tensor& tensor : list) elements += tensor.numel();
    if (!is_large(elements)) return false;
    const at::Tensor& first = list.front();
    bool are_contiguous = true, are_channels_last = true, are_mixed = false;
    for (const at::Tensor& tensor : list) {
      if (!is_plain(tensor, first.device())) return false;
      are_contiguous &= tensor.is_contiguous();
      are_channels_last &= tensor.is_contiguous(at::MemoryFormat::ChannelsLast);
      are_mixed |= tensor.dtype() != first.dtype();
    }
    return are_mixed || !(are_contiguous || are_channels_last);
  }

  static int64_t broadcast_elements(const at::Tensor& a, const at::Tensor& b) {
    const at::IntArrayRef p = a.sizes(), q = b.sizes();
    uint64_t elements = a.numel();
    for (size_t back = 1; back <= q.size(); ++back) {
      const bool spreads = back > p.size() || p[p.size() - back] == 1;
      elements *= spreads ? q[q.size() - back] : 1;
    }
    return elements;
  }

  static bool is_plain(const at::Tensor& tensor, c10::Device device) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const at::ScalarType dtype = tensor.scalar_type();
    return (dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kDouble) &&
           impl.has_storage() && tensor.device() == device && !impl.is_wrapped_number() && !impl.is_neg() &&
           !impl._is_zerotensor() && !impl.is_python_dispatch() && !impl.is_nested() && !is_named(tensor);
  }
};

}  // namespace gate
