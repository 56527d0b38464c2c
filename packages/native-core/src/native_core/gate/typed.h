// A kernel that takes an op's arguments as C++ passes them, so that a small call is declined
// without being boxed and unboxed again, which is most of what a decline costs.
//
// It needs the op's C++ signature. An op whose signature is not listed here works all the same.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/op_registration/infer_schema.h>

namespace gate {

// A SafeKernelFunction offers only boxed calls, so this reads its member: see -fno-access-control.
template <class Safe>
const c10::KernelFunction* function_of(const Safe& safe) {
  if constexpr (requires { static_cast<const c10::KernelFunction*>(&safe.kernel_); }) return &safe.kernel_;
  return nullptr;
}

// `Choose(x)` gives the kernel for a call whose first argument is `x`.
template <class Choose, class Result, class... Rest>
struct Typed : c10::OperatorKernel {
  using Signature = Result(const at::Tensor&, Rest...);
  c10::OperatorHandle op;
  Choose choose;

  Typed(const c10::OperatorHandle& op, Choose choose) : op(op), choose(choose) {}

  Result operator()(c10::DispatchKeySet keys, const at::Tensor& x, Rest... rest) {
    return choose(x).template call<Result, const at::Tensor&, Rest...>(op, keys, x, std::forward<Rest>(rest)...);
  }
};

template <class Choose>
class TypedKernel {
 public:
  std::optional<c10::KernelFunction> found;

  TypedKernel(const c10::OperatorHandle& op, Choose choose) : op(op), choose(choose) {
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
  }

 private:
  const c10::OperatorHandle& op;
  Choose choose;

  // The arguments after the first tensor, of an op with one result or two, and of its out= form.
  template <class... Rest>
  void one() {
    consider<Typed<Choose, at::Tensor, Rest...>>();
    consider<Typed<Choose, at::Tensor&, Rest..., at::Tensor&>>();
  }

  template <class... Rest>
  void two() {
    consider<Typed<Choose, std::tuple<at::Tensor, at::Tensor>, Rest...>>();
    consider<Typed<Choose, std::tuple<at::Tensor&, at::Tensor&>, Rest..., at::Tensor&, at::Tensor&>>();
  }

  template <class Kernel>
  void consider() {
    static const auto schema = c10::inferFunctionSchemaFlattenedReturns<typename Kernel::Signature>();
    if (found || c10::findSchemaDifferences(schema, op.schema())) return;
    try {
      op.typed<typename Kernel::Signature>();  // compares the C++ types themselves
    } catch (const c10::Error&) {
      return;
    }
    found = c10::KernelFunction::makeFromUnboxedFunctor<false, Kernel>(std::make_unique<Kernel>(op, choose));
  }
};

}  // namespace gate
