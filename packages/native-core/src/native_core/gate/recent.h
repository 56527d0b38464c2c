// The registers of recent calls. Most calls repeat one of them but for where their tensors lie, and
// then only the few steps that look at an address need to be taken again.

#pragma once

#include <algorithm>
#include <array>

#include "call.h"

namespace gate {

template <class Answer>
class Recent {
 public:
  // The recording that holds for a call, whose registers it fills. `search` does the same, slowly.
  const Recording<Answer>* find(Call& call, const auto& search) {
    const auto layout = call.layout();
    Entry& entry = entries[call.digest.layout >> (64 - kBits)];
    const size_t inputs = call.registers.size();
    if (const auto* known = entry.recording) {
      prefetch(known), prefetch(entry.results.data(), entry.results.size());
      if (c10::IntArrayRef(entry.layout).equals(layout)) {
        prefetch(known->placed.data(), known->placed.size()), prefetch(known->answer.get());
        call.registers.append(entry.results.begin(), entry.results.end());
        if (known->holds_elsewhere(call.registers)) return known;
        call.registers.resize(inputs);
      }
    }
    const Recording<Answer>* found = search();
    if (found) {
      entry.recording = nullptr;  // until the rest is in place, which may throw
      entry.layout.assign(layout.begin(), layout.end());
      entry.results.assign(call.registers.begin() + inputs, call.registers.end());
      entry.recording = found;
    }
    return found;
  }

  // Call it before a recording is freed.
  void clear() {
    for (Entry& entry : entries) entry.recording = nullptr;
  }

 private:
  static constexpr int kBits = 6;

  struct Entry {
    const Recording<Answer>* recording = nullptr;
    std::vector<int64_t> layout, results;
  };
  std::array<Entry, 1 << kBits> entries;
};

}  // namespace gate
