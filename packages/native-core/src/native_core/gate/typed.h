// A kernel that takes an op's arguments as C++ passes them, so that a call which the gate can
// answer is not boxed and unboxed again. That would be most of what a decline costs.
//
// It needs the op's C++ signature. `build.py` writes typed_ops.h, with those of the ops in the
// installed packages' tables. An op with another signature works all the same, boxed.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/op_registration/infer_schema.h>

#include <algorithm>
#include <vector>

#include "memo.h"
#include "typed_ops.h"

namespace gate {

// A SafeKernelFunction offers only boxed calls, so this reads its member: see -fno-access-control.
template <class Safe>
const c10::KernelFunction* function_of(const Safe& safe) {
  if constexpr (requires { static_cast<const c10::KernelFunction*>(&safe.kernel_); }) return &safe.kernel_;
  return nullptr;
}

template <class Signature>
struct Typed;

template <class Result, class... Given>
struct Typed<Result(Given...)> : Entrance {
  const c10::KernelFunction previous;
  // A composite's calls must be tested first, since their sizes may be symbolic.
  const bool may_hurry = previous.isValidUnboxed() && !reading.is_composite;
  explicit Typed(Gate* gate) : Entrance(gate), previous(*function_of(gate->previous)) {}

  // Each line of code that this touches costs a cache miss, so only the commonest path is inlined.
  [[gnu::always_inline]] Result operator()(c10::DispatchKeySet keys, Given... given) {
    if (!may_hurry || !declines<true>(given...)) [[unlikely]] return look_up(keys, std::forward<Given>(given)...);
    if (!previous.isValidUnboxed()) __builtin_unreachable();  // or `call` brings its boxing along
    return pass(previous, keys, std::forward<Given>(given)...);
  }

  [[gnu::noinline]] Result look_up(c10::DispatchKeySet keys, Given... given) {
    const c10::KernelFunction* next = &previous;
    const bool is_ours = !reading.is_composite || is_plain(keys, gate->key);
    if (is_ours && !declines<false>(given...) && !was_refused(given...)) {
      Results results;
      const Outcome outcome = answer(results, given...);
      if (outcome == Outcome::kReplayed) return returned(results, given...);
      if (outcome != Outcome::kDeclined) next = &gate->asking;
    }
    return pass(*next, keys, std::forward<Given>(given)...);
  }

  [[gnu::always_inline]] bool was_refused(const Given&... given) const {
    if (refusals->is_empty()) return false;
    Glance glance(reading);
    (glance.take(given), ...);
    return glance.is_distinct() && refusals->stops(glance);
  }

  // noinline: keeps the 5 KB Call out of the frame that calls aten.
  [[gnu::noinline]] Outcome answer(Results& results, const Given&... given) {
    Call call(reading);
    (call.take(given), ...);
    return gate->answer(call, &results);
  }

  [[gnu::always_inline]] Result pass(const c10::KernelFunction& next, c10::DispatchKeySet keys, Given... given) {
    return next.template call<Result, Given...>(gate->op, keys, std::forward<Given>(given)...);
  }

  // By the screen or the size threshold. With `kAtOnce`, it makes only the quickest tests.
  template <bool kAtOnce, class First = int, class Second = int, class Third = int>
  [[gnu::always_inline]] bool declines(const First& x = 0, const Second& y = 0, const Third& z = 0, const auto&...) {
    if constexpr (std::is_same_v<First, at::Tensor>) {
      if (screen.is_set()) {
        const at::Tensor& other = Screen::second_operand(x, if_tensor(y), if_tensor(z));
        if (kAtOnce ? screen.stops_at_once(x, other) : screen.stops(x, other)) return true;
      }
      return declines_as_small(x);
    } else if constexpr (std::is_same_v<First, at::ITensorListRef> || std::is_same_v<First, at::TensorList>) {
      if constexpr (kAtOnce) return screen.stops_at_once(x);
      if constexpr (std::is_same_v<Second, int64_t>) return screen.stops(x, y);
      return screen.stops(x, 0);
    }
    return false;
  }

  template <class Value>
  [[gnu::always_inline]] static const at::Tensor* if_tensor(const Value& value) {
    if constexpr (std::is_same_v<Value, at::Tensor>) return &value;
    return nullptr;
  }

  static Result returned(Results& results, Given&... given) {
    if constexpr (requires { std::tuple_size<Result>::value; }) {
      return [&]<size_t... kNumbers>(std::index_sequence<kNumbers...>) {
        return Result(one<std::tuple_element_t<kNumbers, Result>>(results[kNumbers], given...)...);
      }(std::make_index_sequence<std::tuple_size_v<Result>>());
    } else if constexpr (!std::is_void_v<Result>) {
      return one<Result>(results[0], given...);
    }
  }

  // An in-place or out= form returns a reference to the argument that it wrote.
  template <class One>
  static One one(at::Tensor& result, Given&... given) {
    if constexpr (std::is_reference_v<One>) {
      std::remove_reference_t<One>* found = nullptr;
      const auto consider = [&]<class Argument>(Argument& argument) {
        if constexpr (std::is_same_v<Argument&, One>) found = argument.is_same(result) ? &argument : found;
      };
      return (consider(given), ...), *found;
    } else {
      return std::move(result);
    }
  }
};

template <class Signature>
[[gnu::cold]] std::optional<c10::KernelFunction> typed_as(Gate* gate) {
  static const auto schema = c10::inferFunctionSchemaFlattenedReturns<Signature>();
  if (c10::findSchemaDifferences(schema, gate->op.schema())) return std::nullopt;
  try {
    gate->op.typed<Signature>();  // compares the C++ types themselves
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  return c10::KernelFunction::makeFromUnboxedFunctor<false, Typed<Signature>>(std::make_unique<Typed<Signature>>(gate));
}

struct TypedOp {
  const char *name, *overload;
  std::optional<c10::KernelFunction> (*kernel)(Gate*);
};

// A table, since the compiler would take a minute over one function that tries each op in turn.
template <class... Ops>
std::vector<TypedOp> table_of(std::tuple<Ops...>*) {
  return {{Ops::name, Ops::overload_name, typed_as<typename Ops::schema>}...};
}

inline std::optional<c10::KernelFunction> typed_kernel(Gate* gate) {
  const c10::OperatorName& own = gate->op.operator_name();
  // Only aten's ops are sure to have a C++ signature to compare with. Long lists are read boxed.
  if (!function_of(gate->previous) || own.getNamespace() != "aten" || gate->reading.has_long_lists) return std::nullopt;
  std::vector<TypedOp> ops = table_of(static_cast<TypedOps*>(nullptr));
  // Its own signature first. Another op's may pass the tests though it has `int` for `SymInt` or
  // the reverse, and some calls would then be boxed.
  std::ranges::stable_partition(ops, [&](TypedOp op) { return own.name == op.name && own.overload_name == op.overload; });
  for (const TypedOp& op : ops) {
    if (auto found = op.kernel(gate)) return found;
  }
  return std::nullopt;
}

}  // namespace gate
