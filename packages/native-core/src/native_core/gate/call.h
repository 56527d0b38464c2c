// A call, split into its signature and the numbers that a recording leaves open.
// `question.py` reads those numbers in the same order.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <string>

#include "tape.h"

namespace gate {

// Torch 2.11 has named tensors, which no Python kernel can pass on. Later versions have none.
template <class Tensor>
bool is_named(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

class Call {
 public:
  c10::SmallVector<const at::Tensor*, 8> tensors;  // by slot; they belong to the stack
  Registers registers;
  bool has_names = false;

  // `sizes` has a bit for each argument that is a SymInt, or a list of them.
  Call(c10::ArrayRef<c10::IValue> arguments, uint64_t sizes) {
    words.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    for (const c10::IValue& argument : arguments) {
      add(argument, sizes & 1);
      sizes >>= 1;
    }
  }

  // Empty if the gate cannot tell this call from others, or has no tensor to name a device.
  std::string signature() const {
    if (!is_known || tensors.empty()) return {};
    return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
  }

 private:
  enum Tag : int64_t { kNone, kTensor, kSize, kInteger, kBool, kReal, kString, kList };
  c10::SmallVector<int64_t, 48> words;
  bool is_known = true;

  void add(const c10::IValue& value, bool is_size) {
    if (value.isNone() || (value.isTensor() && !value.toTensor().defined())) {
      words.push_back(kNone);
    } else if (value.isTensor()) {
      add(value.toTensor());
    } else if (value.isInt() && is_size) {
      words.push_back(kSize);
      registers.push_back(value.toInt());
    } else if (value.isInt()) {
      words.append({kInteger, value.toInt()});
    } else if (value.isBool()) {
      words.append({kBool, value.toBool()});
    } else if (value.isDouble()) {
      words.append({kReal, std::bit_cast<int64_t>(value.toDouble())});
    } else if (value.isString()) {
      const std::string& text = value.toStringRef();
      words.append({kString, static_cast<int64_t>(text.size())});
      words.append(text.begin(), text.end());
    } else if (value.isList()) {
      words.append({kList, static_cast<int64_t>(value.toListRef().size())});
      for (const c10::IValue& item : value.toListRef()) add(item, is_size);
    } else {
      is_known = false;
    }
  }

  void add(const at::Tensor& tensor) {
    has_names |= is_named(tensor);
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    // Python sees a wrapped number as no tensor, and a subclass may have no memory to look at.
    if (!impl.has_storage() || impl.is_wrapped_number() || impl.is_python_dispatch() ||
        impl._is_zerotensor() || impl.is_nested()) {
      is_known = false;
      return;
    }
    tensors.push_back(&tensor);
    words.append({kTensor, static_cast<int64_t>(impl.key_set().raw_repr()),
                  static_cast<int64_t>(tensor.scalar_type()), impl.device().index(), impl.dim()});
    // Unlike `data_ptr`, this keeps copy-on-write shared, and places an empty tensor too.
    const c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
    const int64_t offset = impl.storage_offset() * impl.itemsize();
    registers.append({reinterpret_cast<int64_t>(storage->data()) + offset,
                      reinterpret_cast<int64_t>(storage)});
    registers.append(impl.sizes().begin(), impl.sizes().end());
    registers.append(impl.strides().begin(), impl.strides().end());
  }
};

}  // namespace gate
