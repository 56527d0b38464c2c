// For ops that every program calls all the time: the calls that need not even be looked up.
//
// One passes only if it is between plain tensors on one device, has a large result, and has a
// broadcast, a stride, two dtypes or, in a list, very short rows. On the others aten is near the
// floor, or we cannot help. The op's table says what is large, and which dtypes, casts and numbers
// pass: see `Op` in `plan/op.py`.
//
// A call that we take costs the host less than aten's, but only while our code is in the CPU's caches.
// A program that splits such calls between us and aten keeps neither's there. So a smaller result
// counts as large until the op has stopped `kPatience` calls since its last large one.

#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/ivalue.h>
#include <c10/util/accumulate.h>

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
  void set(uint64_t* tally, int64_t below, int64_t follows_from, uint64_t types, bool downcasts, bool numbers, bool on) {
    counter = tally, dtypes = types, stops_downcasts = downcasts, takes_numbers = numbers, is_on = on;
    patience = 0, smallest_follower = follows_from, smallest = below;
  }

  bool is_set() const { return smallest.load(std::memory_order_acquire) != 0; }

  // What is screened beside the first argument: the second, or without one the first again. After a
  // condition, as in `where`, it is the larger of the two that follow.
  [[gnu::always_inline]] static const at::Tensor& second_operand(const at::Tensor& first, const at::Tensor* second,
                                                                 const at::Tensor* third) {
    if (!second) return first;
    return third && first.scalar_type() == at::kBool && third->numel() > second->numel() ? *third : *second;
  }

  // The commonest of the calls that `stops` does. Every op shares this code, which keeps it cached.
  [[gnu::hot, gnu::noinline, gnu::flatten]] bool stops_at_once(const at::Tensor& a, const at::Tensor& b) {
    const int64_t elements = broadcast_elements(a, b);
    if (is_large(elements)) [[unlikely]] {
      if (a.dtype() != b.dtype() || !is_whole(a, elements) || !is_whole(b, elements)) return false;
    }
    return stop();
  }

  [[gnu::hot, gnu::noinline, gnu::flatten]] bool stops_at_once(const at::ITensorListRef& list) {
    if (!is_set() || !list.isUnboxed()) [[unlikely]] return false;
    int64_t elements = 0;
    for (const at::Tensor& tensor : list.toUnboxed()) elements += tensor.numel();
    return !is_large(elements) && stop();
  }

  bool stops(const at::Tensor& a, const at::Tensor& b) {
    if (!is_on || !a.defined() || !b.defined()) return stop();
    const int64_t elements = broadcast_elements(a, b);
    return is_large(elements) && passes(a, b, elements) ? let_pass(elements) : stop();
  }

  bool stops(const at::ITensorListRef& list, int64_t dim) {
    if (!is_set()) return false;
    int64_t elements = 0;
    for (const at::Tensor& tensor : list) elements += tensor.numel();
    return is_on && is_large(elements) && passes(list, dim, elements) ? let_pass(elements) : stop();
  }

  bool stops_boxed(c10::ArrayRef<c10::IValue> arguments) {
    if (!is_set() || arguments.empty()) return false;
    if (arguments[0].isTensorList()) {
      return stops(arguments[0].toTensorList(), arguments.size() > 1 && arguments[1].isInt() ? arguments[1].toInt() : 0);
    }
    const auto tensor = [&](size_t k) { return k < arguments.size() && arguments[k].isTensor() ? &arguments[k].toTensor() : nullptr; };
    return tensor(0) && stops(*tensor(0), second_operand(*tensor(0), tensor(1), tensor(2)));
  }

 private:
  static constexpr uint8_t kPatience = 16;
  static constexpr int64_t kShortRowBytes = 64;

  std::atomic<int64_t> smallest{0}, smallest_follower{0};
  std::atomic<uint8_t> patience{0};
  std::atomic<bool> is_on{false}, stops_downcasts{false}, takes_numbers{false};
  std::atomic<uint64_t*> counter{nullptr};
  std::atomic<uint64_t> dtypes{0};  // a bit for each `ScalarType`

  bool is_large(int64_t elements) const { return elements >= (patience ? smallest_follower : smallest); }

  // These give what `stops` does. A call may be screened twice, so a follower changes nothing.
  bool let_pass(int64_t elements) {
    if (elements >= smallest) patience.store(kPatience, std::memory_order_relaxed);
    return false;
  }

  bool stop() {
    if (const uint8_t left = patience) patience.store(left - 1, std::memory_order_relaxed);
    count_roughly(counter);
    return true;
  }

  static bool is_whole(const at::Tensor& tensor, int64_t elements) {
    return tensor.numel() == elements && tensor.is_contiguous();
  }

  [[gnu::noinline, gnu::flatten]] bool passes(const at::Tensor& a, const at::Tensor& b, int64_t elements) const {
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

  [[gnu::noinline, gnu::flatten]] bool passes(const at::ITensorListRef& list, int64_t dim, int64_t elements) const {
    const at::Tensor& first = list.front();
    bool are_contiguous = true, are_channels_last = true, are_mixed = false;
    for (const at::Tensor& tensor : list) {
      if (!is_plain(tensor, first.device())) return false;
      are_contiguous &= tensor.is_contiguous();
      are_channels_last &= tensor.is_contiguous(at::MemoryFormat::ChannelsLast);
      are_mixed |= tensor.dtype() != first.dtype();
    }
    if (are_mixed || !are_contiguous) return are_mixed || !are_channels_last;
    // Joined along `dim`, they take turns to give the result a row. aten is slow if those are short.
    const int64_t before = dim < 0 ? dim + first.dim() : dim;
    if (before < 0 || before >= first.dim()) return false;
    const int64_t rows = c10::multiply_integers(first.sizes().slice(0, before)) * list.size();
    return elements * first.itemsize() <= rows * kShortRowBytes;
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

  bool is_plain(const at::Tensor& tensor, c10::Device device) const {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    return (dtypes >> static_cast<int>(tensor.scalar_type()) & 1) &&
           impl.has_storage() && tensor.device() == device && !impl.is_wrapped_number() && !impl.is_neg() &&
           !impl._is_zerotensor() && !impl.is_python_dispatch() && !impl.is_nested() && !is_named(tensor);
  }
};

}  // namespace gate
