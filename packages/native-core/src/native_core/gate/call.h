// A call, split into its signature and the numbers that a recording leaves open.
// `question.py` reads those numbers in the same order.

#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <string_view>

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
  c10::SmallVector<const at::Tensor*, 8> tensors;  // by slot; they belong to the caller
  Registers registers;
  c10::SmallVector<size_t, 16> places;  // the registers that hold an address or a storage
  bool has_names = false;

  // `sizes` has a bit for each argument that is a SymInt, a list of them, or an `alpha`.
  explicit Call(uint64_t sizes) : sizes(sizes) {
    words.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  }

  // The next argument, boxed or not: both give the same words. It must outlive the call.
  template <class Value>
  void take(const Value& argument) {
    add(argument);
    sizes >>= 1;
  }

  // Something else that the answer rests on.
  void note(bool fact) { add(fact); }

  // Empty if the gate cannot tell this call from others, or has no tensor to name a device.
  std::string_view signature() const {
    if (!is_known || has_names || tensors.empty()) return {};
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
  enum Tag : int64_t { kNone, kTensor, kSize, kInteger, kBool, kReal, kOpenReal, kString, kList };
  c10::SmallVector<int64_t, 48> words;
  uint64_t sizes;
  bool is_known = true;

  void add(const c10::IValue& value) {
    if (value.isNone()) {
      words.push_back(kNone);
    } else if (value.isTensor()) {
      add(value.toTensor());
    } else if (value.isInt()) {
      add(value.toInt());
    } else if (value.isBool()) {
      add(value.toBool());
    } else if (value.isDouble()) {
      add(value.toDouble());
    } else if (value.isString()) {
      const std::string& text = value.toStringRef();
      words.append({kString, static_cast<int64_t>(text.size())});
      words.append(text.begin(), text.end());
    } else if (value.isList()) {
      add(value.toListRef());
    } else {
      is_known = false;
    }
  }

  void add(int64_t value) {
    if (sizes & 1) return words.push_back(kSize), registers.push_back(value);
    words.append({kInteger, value});
  }

  void add(bool value) { words.append({kBool, value}); }

  void add(double value) {
    if (sizes & 1) return words.push_back(kOpenReal), registers.push_back(std::bit_cast<int64_t>(value));
    words.append({kReal, std::bit_cast<int64_t>(value)});
  }

  void add(const at::ITensorListRef& list) {
    words.append({kList, static_cast<int64_t>(list.size())});
    for (const at::Tensor& tensor : list) add(tensor);
  }

  void add(const c10::SymInt& size) { size.is_heap_allocated() ? void(is_known = false) : add(size.as_int_unchecked()); }
  void add(at::ScalarType dtype) { add(static_cast<int64_t>(dtype)); }
  void add(const at::Scalar& number) { add(c10::IValue(number)); }
  void add(at::OptionalIntArrayRef list) { list ? add(*list) : words.push_back(kNone); }

  template <class Value>
  void add(const std::optional<Value>& value) {
    value ? add(*value) : words.push_back(kNone);
  }

  template <size_t kLength>
  void add(const std::array<bool, kLength>& mask) {
    add(c10::ArrayRef<bool>(mask));
  }

  template <class Item>
  void add(c10::ArrayRef<Item> list) {
    words.append({kList, static_cast<int64_t>(list.size())});
    for (const Item& item : list) add(item);
  }

  [[gnu::noinline, gnu::flatten]] void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return words.push_back(kNone);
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
    places.append({registers.size(), registers.size() + 1});
    registers.append({reinterpret_cast<int64_t>(storage->data()) + offset,
                      reinterpret_cast<int64_t>(storage)});
    registers.append(impl.sizes().begin(), impl.sizes().end());
    registers.append(impl.strides().begin(), impl.strides().end());
  }
};

}  // namespace gate
