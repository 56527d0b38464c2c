// What the gate of one slot remembers, and how it answers a call from that.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "program.h"
#include "recent.h"
#include "refusals.h"
#include "screen.h"

namespace gate {

inline std::atomic<uint64_t> epoch{1};

struct Answer {
  std::vector<int64_t> words;  // every list below is a part of it
  enum Kind : int64_t { kDecline, kReplay, kAskRouter } kind;  // `slot.py` has the same list
  c10::ArrayRef<uint64_t*> counters;
  std::optional<Program> program;

  explicit Answer(c10::IntArrayRef encoded) : words(encoded.vec()) {
    Reader in(words.data());
    kind = static_cast<Kind>(in.next()), counters = in.list<uint64_t*>();
    if (kind == kReplay) program.emplace(in);
  }
};

// A plan that pins a size has a recording for every length, so the memo is bounded.
constexpr size_t kMostRecordings = 4096;

enum class Outcome { kDeclined, kReplayed, kForRouter, kUnknown };

struct SignatureHash : std::hash<std::string_view> {
  using is_transparent = void;  // so that a look-up makes no string
};

struct Gate;

// The kernel that lies in the slot. In a real program its memory has left the caches by the next
// call, so it holds all that an immediate decline reads, with no pointer to follow first.
struct alignas(128) Entrance : c10::OperatorKernel {
  Gate* gate;
  Screen screen;
  std::atomic<int64_t> declined_below{0};  // elements of the first argument
  std::atomic<uint64_t*> declined_counter{nullptr};
  Reading reading;
  Refusals* refusals;

  explicit Entrance(Gate* gate);

  [[gnu::always_inline]] bool declines_as_small(const at::Tensor& x) {
    if (x.numel() >= declined_below.load(std::memory_order_acquire)) return false;
    count_roughly(declined_counter.load(std::memory_order_relaxed));
    return true;
  }
};

struct Gate {
  c10::OperatorHandle op;
  c10::SafeKernelFunction previous;
  c10::DispatchKey key;
  Reading reading;  // for a composite, the gate lies in the composite's slot, for the calls of `key`
  std::optional<c10::OperatorHandle> router_op;  // see `install_apart` in `dispatcher.py`
  std::optional<c10::SafeKernelFunction> router;
  c10::KernelFunction kernel;  // which owns the entrance
  Entrance* entrance = nullptr;
  c10::KernelFunction asking;  // goes to the router, for a call that could not be replayed
  std::optional<c10::RegistrationHandleRAII> registration, cover;

  std::mutex mutex;  // guards the rest and the entrance's threshold, and is never held across a call
  std::unordered_map<std::string, std::unique_ptr<Recording<Answer>>, SignatureHash, std::equal_to<>> recordings;
  size_t recorded = 0;
  Recent<Answer> recent;
  Refusals refusals;  // which may be read without it

  c10::RegistrationHandleRAII put_in_slot(c10::KernelFunction kernel, const char* label) {
    const auto slot = reading.is_composite ? c10::DispatchKey::CompositeImplicitAutograd : key;
    return c10::Dispatcher::singleton().registerImpl(op.operator_name(), slot, std::move(kernel), std::nullopt, nullptr, label);
  }

  // Without `results`, it replays nothing.
  [[gnu::noinline]] Outcome answer(Call& call, Results* results) {
    const auto answer = find(call);
    if (!answer) return Outcome::kUnknown;
    if (answer->kind == Answer::kAskRouter) return Outcome::kForRouter;
    prefetch(answer->words.data(), answer->words.size());
    for (uint64_t* counter : answer->counters) prefetch(counter);
    if (answer->program && !(results && answer->program->replay(call, *results))) return Outcome::kUnknown;
    for (uint64_t* counter : answer->counters) count(counter);
    return answer->program ? Outcome::kReplayed : Outcome::kDeclined;
  }

  std::shared_ptr<const Answer> find(Call& call) {
    const std::lock_guard lock(mutex);
    if (call.signature().empty()) return nullptr;
    const auto* recording = recent.find(call, [&]() -> const Recording<Answer>* {
      const auto found = recordings.find(call.signature());
      return found == recordings.end() ? nullptr : found->second->find(call.registers);
    });
    if (!recording) return nullptr;
    if (recording->answer->kind == Answer::kDecline) {
      refusals.add(call.digest, recording->is_placed, recording->answer->counters.front());
    }
    return recording->answer;
  }

  void insert(std::string_view signature, std::unique_ptr<Recording<Answer>> recording) {
    if (recorded++ == kMostRecordings) drop_recordings();
    recent.clear(), refusals.clear();  // it may replace others
    Recording<Answer>::insert(recordings[std::string(signature)], std::move(recording));
  }

  void drop_recordings() {
    recent.clear(), refusals.clear();
    recordings.clear();
    recorded = 0;
  }
};

inline Entrance::Entrance(Gate* gate) : gate(gate), reading(gate->reading), refusals(&gate->refusals) {}

}  // namespace gate
