// A kernel that takes an op's arguments as C++ passes them, so that a call which the gate can
// answer is not boxed and unboxed again. That would be most of what a decline costs.
//
// It needs the op's C++ signature. An op whose signature is not listed here works all the same.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/op_registration/infer_schema.h>

#include "memo.h"

namespace gate {

// A SafeKernelFunction offers only boxed calls, so this reads its member: see -fno-access-control.
template <class Safe>
const c10::KernelFunction* function_of(const Safe& safe) {
  if constexpr (requires { static_cast<const c10::KernelFunction*>(&safe.kernel_); }) return &safe.kernel_;
  return nullptr;
}

template <class Result, class First, class... Rest>
struct Typed : Entrance {
  using Signature = Result(First, Rest...);
  const c10::KernelFunction previous;
  explicit Typed(Gate* gate) : Entrance(gate), previous(*function_of(gate->previous)) {}

  // Each line of code that this touches costs a cache miss, so all but the commonest path is apart.
  [[gnu::always_inline]] Result operator()(c10::DispatchKeySet keys, First x, Rest... rest) {
    if (!previous.isValidUnboxed() || !declines_at_once(x, rest...)) [[unlikely]] {
      return look_up(keys, x, std::forward<Rest>(rest)...);
    }
    if (!previous.isValidUnboxed()) __builtin_unreachable();  // or `call` brings its boxing along
    return pass(previous, keys, x, std::forward<Rest>(rest)...);
  }

  [[gnu::noinline]] Result look_up(c10::DispatchKeySet keys, First x, Rest... rest) {
    const c10::KernelFunction* next = &previous;
    if (!declines(x, rest...) && !was_refused(x, rest...)) {
      Results results;
      const Outcome outcome = answer(results, x, rest...);
      if (outcome == Outcome::kReplayed) return returned(results, std::tie(x, rest...));
      if (outcome != Outcome::kDeclined) next = &gate->asking;
    }
    return pass(*next, keys, x, std::forward<Rest>(rest)...);
  }

  [[gnu::always_inline]] bool was_refused(const auto&... arguments) const {
    if (refusals->is_empty()) return false;
    Glance glance(sizes);
    (glance.take(arguments), ...);
    return glance.is_distinct() && refusals->stops(glance);
  }

  // Apart, or aten's kernel would run below a call's 5 KB, on lines of the stack that are cold.
  [[gnu::noinline]] Outcome answer(Results& results, const auto&... arguments) {
    Call call(sizes);
    (call.take(arguments), ...);
    return gate->answer(call, &results);
  }

  [[gnu::always_inline]] Result pass(const c10::KernelFunction& next, c10::DispatchKeySet keys, First x, Rest... rest) {
    return next.template call<Result, First, Rest...>(gate->op, keys, x, std::forward<Rest>(rest)...);
  }

  [[gnu::always_inline]] bool declines_at_once(const at::Tensor& x, const at::Tensor& y, const auto&...) {
    return screen.stops_at_once(x, y) || declines_as_small(x);
  }
  [[gnu::always_inline]] bool declines_at_once(const at::Tensor& x, const auto&...) { return declines_as_small(x); }
  [[gnu::always_inline]] bool declines_at_once(const at::ITensorListRef& list, const auto&...) {
    return screen.stops_at_once(list);
  }

  bool declines(const at::Tensor& x, const at::Tensor& y, const auto&...) { return screen.stops(x, y) || declines_as_small(x); }
  bool declines(const at::Tensor& x, const auto&...) { return declines_as_small(x); }
  bool declines(const at::ITensorListRef& list, const auto&...) { return screen.stops(list); }

  // An in-place form returns a reference to its first argument, and an out= form to its last ones.
  static Result returned(Results& results, auto rest) {
    constexpr size_t kLast = sizeof...(Rest);
    if constexpr (std::is_same_v<Result, at::Tensor>) {
      return std::move(results[0]);
    } else if constexpr (std::is_same_v<Result, at::Tensor&>) {
      return std::get<std::is_same_v<First, at::Tensor&> ? 0 : kLast>(rest);
    } else if constexpr (std::is_same_v<Result, std::tuple<at::Tensor, at::Tensor>>) {
      return {std::move(results[0]), std::move(results[1])};
    } else if constexpr (std::is_same_v<Result, std::tuple<at::Tensor, at::Tensor, at::Tensor>>) {
      return {std::move(results[0]), std::move(results[1]), std::move(results[2])};
    } else {
      return {std::get<kLast - 1>(rest), std::get<kLast>(rest)};
    }
  }
};

class TypedKernel {
 public:
  std::optional<c10::KernelFunction> found;

  explicit TypedKernel(Gate* gate) : gate(gate) {
    // Only aten's ops are sure to have a C++ signature to compare with.
    if (!function_of(gate->previous) || gate->op.operator_name().getNamespace() != "aten") return;
    using Dim = int64_t;
    using Dims = at::IntArrayRef;
    using AnyDims = at::OptionalIntArrayRef;
    using Dtype = std::optional<at::ScalarType>;
    using Scalar = const std::optional<at::Scalar>&;
    one<>(), one<Dtype>(), one<Dims>();
    one<Dim, bool>(), one<Dims, bool>(), one<AnyDims, bool>(), one<std::optional<Dim>, bool>();
    one<Dim, bool, Dtype>(), one<AnyDims, bool, Dtype>(), one<AnyDims, Scalar, bool>();
    one<const at::Scalar&, AnyDims, bool, Dtype>();
    two<Dim, bool>(), two<std::optional<Dim>, bool>(), two<AnyDims, Scalar, bool>();
    two<int64_t, Dim, bool, bool>();

    using Tensor = const at::Tensor&;
    using Weight = const std::optional<at::Tensor>&;
    using Size = c10::SymInt;
    using Shape = c10::SymIntArrayRef;
    one<Tensor, Dim, at::ScalarType>();
    two<Dims, Weight, std::optional<double>>(), two<Tensor, Dims, Tensor, Weight, std::array<bool, 2>>();
    three<Shape, Weight, Weight, double>(), three<Tensor, Shape, Tensor, Tensor, Weight, Weight, std::array<bool, 3>>();
    three<Weight, Weight, Size, Size, Size, int64_t, double>();
    three<Tensor, Tensor, Tensor, Weight, Size, Size, Size, int64_t, std::array<bool, 3>>();

    two<std::optional<bool>, Dim, bool>(), two<Size, Dim, bool>();

    one<Dim>(), one<Dim, Dtype>(), two<Dim>(), in_place<Dim, Dtype>();

    one<Tensor>(), one<Tensor, const at::Scalar&>();
    in_place<Tensor>(), in_place<Tensor, const at::Scalar&>(), in_place<Tensor, bool>();
    consider<Typed<at::Tensor, const at::ITensorListRef&, Dim>>();
    consider<Typed<at::Tensor&, const at::ITensorListRef&, Dim, at::Tensor&>>();
  }

 private:
  Gate* gate;

  // The arguments after the first tensor, of an op with one result or two, and of its out= form.
  template <class... Rest>
  void one() {
    consider<Typed<at::Tensor, const at::Tensor&, Rest...>>();
    consider<Typed<at::Tensor&, const at::Tensor&, Rest..., at::Tensor&>>();
  }

  template <class... Rest>
  void two() {
    consider<Typed<std::tuple<at::Tensor, at::Tensor>, const at::Tensor&, Rest...>>();
    consider<Typed<std::tuple<at::Tensor&, at::Tensor&>, const at::Tensor&, Rest..., at::Tensor&, at::Tensor&>>();
  }

  template <class... Rest>
  void three() {
    consider<Typed<std::tuple<at::Tensor, at::Tensor, at::Tensor>, const at::Tensor&, Rest...>>();
  }

  template <class... Rest>
  void in_place() {
    consider<Typed<at::Tensor&, at::Tensor&, Rest...>>();
  }

  template <class Kernel>
  void consider() {
    static const auto schema = c10::inferFunctionSchemaFlattenedReturns<typename Kernel::Signature>();
    if (found || c10::findSchemaDifferences(schema, gate->op.schema())) return;
    try {
      gate->op.typed<typename Kernel::Signature>();  // compares the C++ types themselves
    } catch (const c10::Error&) {
      return;
    }
    found = c10::KernelFunction::makeFromUnboxedFunctor<false, Kernel>(std::make_unique<Kernel>(gate));
  }
};

}  // namespace gate
