// A call in full, to look up and replay, and its digest, which is quicker to take.

#pragma once

#include <string_view>

#include "arguments.h"
#include "tape.h"

namespace gate {

struct Digest {
  uint64_t layout = 0;  // of all but where the tensors lie
  uint64_t places = 0;

  void word(int64_t value) { mix(layout, value); }
  void number(int64_t value) { mix(layout, value); }
  void place(const at::Tensor&, int64_t address, int64_t storage) { mix(places, address), mix(places, storage); }

 private:
  static void mix(uint64_t& hash, uint64_t value) {
    const auto product = static_cast<unsigned __int128>(hash ^ value ^ 0x2545f4914f6cdd1d) * 0x9e3779b97f4a7c15;
    hash = static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
  }
};

struct Glance : Arguments<Glance>, Digest {
  explicit Glance(Reading op) { start(op); }
  void long_list(LongList) {}
};

class Call : public Arguments<Call> {
 public:
  c10::SmallVector<const at::Tensor*, 8> tensors;  // by slot; they belong to the caller
  Digest digest;
  c10::SmallVector<size_t, 16> places;  // the registers that hold an address or a storage
  Registers registers;
  c10::SmallVector<PlacedList, 6> lists;

  explicit Call(Reading op) { start(op); }

  void word(int64_t value) { words.push_back(value), digest.word(value); }
  void number(int64_t value) { registers.push_back(value), digest.number(value); }

  void long_list(LongList list) { lists.push_back({static_cast<int64_t>(tensors.size()), list}); }

  void place(const at::Tensor& tensor, int64_t address, int64_t storage) {
    tensors.push_back(&tensor);
    places.append({registers.size(), registers.size() + 1});
    registers.append({address, storage});
    digest.place(tensor, address, storage);
  }

  // Empty if the gate cannot tell this call from others, or has no tensor to name a device.
  std::string_view signature() const {
    if (!is_distinct() || tensors.empty()) return {};
    return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
  }

  // The signature and every input but the places: all that the calls of a loop have in common.
  c10::SmallVector<int64_t, 96> layout() const {
    c10::SmallVector<int64_t, 96> all{static_cast<int64_t>(words.size())};
    all.append(words), all.append(registers);
    for (size_t place : places) all[1 + words.size() + place] = 0;
    return all;
  }

 private:
  c10::SmallVector<int64_t, 48> words;
};

}  // namespace gate
