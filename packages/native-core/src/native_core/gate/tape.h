// Runs what `tape.py` recorded on a new call's sizes, to find the answer that holds for them.
//
// A plan is deterministic, so two recordings of one signature have the same steps up to the first
// guard whose outcome differs. They form a tree, and a call walks it once, with no backtracking.

#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <map>
#include <memory>
#include <numeric>
#include <vector>

namespace gate {

// `tape.py` has the same list. From kLess on, the steps are guards.
enum Code : int64_t {
  kAdd, kSubtract, kMultiply, kDivide, kRemainder, kShiftLeft, kShiftRight, kAnd, kOr, kXor,
  kSmaller, kLarger, kGcd, kSquareRoot, kBitLength,
  kToReal, kRealAdd, kRealSubtract, kRealMultiply, kRealDivide,
  kLess, kEqual, kRealLess, kRealAtMost, kRealEqual, kPin,
};
constexpr int64_t kCodeBits = 31, kFirstIsValue = 32, kSecondIsValue = 64;

struct Step {
  int64_t code, a, b, outcome;

  bool is_guard() const { return (code & kCodeBits) >= kLess; }
  bool fails_with(int64_t result) const { return is_guard() && result != outcome; }
};

// Seldom-used memory is cold. Asked for together, its lines arrive in about the time of one.
template <class Item>
void prefetch(const Item* items, size_t count = 1) {
  const auto* bytes = reinterpret_cast<const char*>(items);
  for (size_t offset = 0; offset < count * sizeof(Item); offset += 64) __builtin_prefetch(bytes + offset);
}

// A real number is held as its bits.
using Registers = c10::SmallVector<int64_t, 512>;

// Python's result. False where that is an exception, or does not fit 64 bits.
C10_ALWAYS_INLINE bool compute(int64_t code, int64_t a, int64_t b, int64_t& result) {
  const auto give = [&](int64_t value) { return result = value, true; };
  const auto give_real = [&](double value) { return give(std::bit_cast<int64_t>(value)); };
  const double x = std::bit_cast<double>(a), y = std::bit_cast<double>(b);
  constexpr int64_t kExact = int64_t{1} << 53;
  // Most divisors are powers of two, which need no division and no loop.
  const auto by_power_of_two = [&] { return b > 0 && (b & (b - 1)) == 0; };
  switch (code) {
    case kAdd: return !__builtin_add_overflow(a, b, &result);
    case kSubtract: return !__builtin_sub_overflow(a, b, &result);
    case kMultiply: return !__builtin_mul_overflow(a, b, &result);
    case kDivide:
    case kRemainder: {
      if (by_power_of_two()) return give(code == kDivide ? a >> std::countr_zero<uint64_t>(b) : a & (b - 1));
      if (b == 0 || (a == INT64_MIN && b == -1)) return false;
      const bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
      return give(code == kDivide ? a / b - rounded_up : a % b + rounded_up * b);
    }
    case kShiftLeft: return b >= 0 && (b < 64 ? give(a << b) && result >> b == a : !a && give(0));
    case kShiftRight: return b >= 0 && give(a >> std::min<int64_t>(b, 63));
    case kAnd: return give(a & b);
    case kOr: return give(a | b);
    case kXor: return give(a ^ b);
    case kSmaller: return give(std::min(a, b));
    case kLarger: return give(std::max(a, b));
    case kGcd:
      if (by_power_of_two()) return give(int64_t{1} << std::countr_zero<uint64_t>(a | b));
      return a != INT64_MIN && b != INT64_MIN && give(std::gcd(a, b));
    case kSquareRoot: {
      if (a < 0) return false;
      const auto root = static_cast<uint64_t>(std::sqrt(static_cast<double>(a)));  // or one more
      return give(root - (root * root > static_cast<uint64_t>(a)));
    }
    case kBitLength: return give(std::bit_width(a < 0 ? -static_cast<uint64_t>(a) : a));
    case kToReal: return -kExact <= a && a <= kExact && give_real(static_cast<double>(a));
    case kRealAdd: return give_real(x + y);
    case kRealSubtract: return give_real(x - y);
    case kRealMultiply: return give_real(x * y);
    case kRealDivide: return y != 0 && give_real(x / y);
    case kLess: return give(a < b);
    case kEqual: return give(a == b);
    case kRealLess: return give(x < y);
    case kRealAtMost: return give(x <= y);
    case kRealEqual: return give(x == y);
    case kPin: return give(a);
  }
  return false;
}

C10_ALWAYS_INLINE bool compute(const Step& step, const Registers& registers, int64_t& result) {
  const int64_t a = step.code & kFirstIsValue ? step.a : registers[step.a];
  const int64_t b = step.code & kSecondIsValue ? step.b : registers[step.b];
  return compute(step.code & kCodeBits, a, b, result);
}

template <class Answer>
struct Recording {
  std::vector<Step> steps;
  // Those that depend on where a tensor lies, each with the register that it fills.
  std::vector<std::pair<Step, size_t>> placed;
  bool is_placed = false;  // one of them is a guard
  std::shared_ptr<const Answer> answer;
  // The recordings that leave this one at a guard, by its position and their outcome.
  std::map<std::pair<size_t, int64_t>, std::unique_ptr<Recording>> branches;

  // `places` are the inputs that hold an address or a storage.
  Recording(c10::ArrayRef<Step> all, size_t inputs, c10::ArrayRef<size_t> places) : steps(all.vec()) {
    std::vector<bool> moves(inputs);  // for each register
    for (size_t place : places) moves[place] = true;
    for (const Step& step : steps) {
      moves.push_back((!(step.code & kFirstIsValue) && moves[step.a]) || (!(step.code & kSecondIsValue) && moves[step.b]));
      if (moves.back()) placed.emplace_back(step, moves.size() - 1), is_placed |= step.is_guard();
    }
  }

  // `registers` holds the inputs, and gains the result of each step. Null if no recording holds.
  [[gnu::flatten]] const Recording* find(Registers& registers) const {
    const Recording* at = this;
    prefetch(steps.data(), steps.size());
    for (size_t position = 0; position < at->steps.size(); ++position) {
      const Step& step = at->steps[position];
      int64_t result;
      if (!compute(step, registers, result)) return nullptr;
      registers.push_back(result);
      if (step.fails_with(result)) {
        const auto branch = at->branches.find({position, result});
        if (branch == at->branches.end()) return nullptr;
        at = branch->second.get();
      }
    }
    return at;
  }

  // `registers` are those of a call that it held for, but for other places. Whether it holds again.
  [[gnu::flatten]] bool holds_elsewhere(Registers& registers) const {
    for (const auto& [step, filled] : placed) {
      if (!compute(step, registers, registers[filled]) || step.fails_with(registers[filled])) return false;
    }
    return true;
  }

  // Where the steps themselves differ, as after an overflow, the fresh recording takes over.
  static void insert(std::unique_ptr<Recording>& root, std::unique_ptr<Recording> fresh) {
    std::unique_ptr<Recording>* place = &root;
    for (size_t position = 0; *place; ++position) {
      Recording& old = **place;
      if (position == old.steps.size() && position == fresh->steps.size()) {
        old.answer = std::move(fresh->answer);
        return;
      }
      if (position == old.steps.size() || position == fresh->steps.size()) break;
      const Step &was = old.steps[position], &is = fresh->steps[position];
      if (was.code != is.code || was.a != is.a || was.b != is.b) break;
      if (was.outcome != is.outcome) place = &old.branches[{position, is.outcome}];
    }
    *place = std::move(fresh);
  }
};

}  // namespace gate
