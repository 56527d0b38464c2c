// The digests of a few calls that were declined. A repeat is turned away with no lock and no look-up.
//
// Another call has the same digest once in about 2^64, and would then only get aten's kernel.

#pragma once

#include <array>
#include <atomic>

#include "call.h"
#include "screen.h"

namespace gate {

class Refusals {
 public:
  bool is_empty() const { return !has_any.load(std::memory_order_relaxed); }

  bool stops(const Digest& digest) const {
    const Entry& entry = entries[digest.layout % kEntries];
    const uint64_t known = entry.digest.load(std::memory_order_acquire);
    if (!known || (known != digest.layout && known != (digest.layout ^ digest.places))) return false;
    count_roughly(entry.counter.load(std::memory_order_relaxed));
    return true;
  }

  // This and `clear` need the gate's mutex. `is_placed` if the answer rests on where the tensors lie.
  void add(const Digest& digest, bool is_placed, uint64_t* counter) {
    Entry& entry = entries[digest.layout % kEntries];
    entry.counter.store(counter, std::memory_order_relaxed);
    entry.digest.store(digest.layout ^ (is_placed ? digest.places : 0), std::memory_order_release);
    has_any.store(true, std::memory_order_relaxed);
  }

  void clear() {
    has_any = false;
    for (Entry& entry : entries) entry.digest = 0;
  }

 private:
  static constexpr size_t kEntries = 16;

  struct Entry {
    std::atomic<uint64_t> digest{0};
    std::atomic<uint64_t*> counter{nullptr};
  };
  std::atomic<bool> has_any{false};
  std::array<Entry, kEntries> entries;
};

}  // namespace gate
