// Reads a call's arguments, boxed or not, as the words of its signature and the numbers that a
// recording leaves open. `question.py` reads those numbers in the same order.

#pragma once

#include <ATen/Context.h>
#include <ATen/core/IListRef.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <bit>
#include <cstring>

#include "composite.h"
#include "lists.h"

namespace gate {

constexpr uint64_t kAlignment = 16;  // the most that a plan asks of an address

// What must be known of an op to read its arguments.
struct Reading {
  uint64_t sizes;  // has a bit for each argument that is a SymInt, a float, a Scalar, or a list of them
  bool is_composite, has_long_lists;
};

// Torch 2.11 has named tensors, which no Python kernel can pass on. Later versions have none.
template <class Tensor>
bool is_named(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

// Whether it stands for a Python float or int, which is what a Python kernel gets in its place.
inline bool is_number(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return impl.is_wrapped_number() && impl.is_cpu() && !impl.is_python_dispatch() && !impl._is_zerotensor() &&
         !impl.is_neg() && (tensor.scalar_type() == at::kDouble || tensor.scalar_type() == at::kLong);
}

// Python sees a wrapped number as no tensor, and a subclass may have no memory to look at.
inline bool is_unreadable(const c10::TensorImpl& impl) {
  return !impl.has_storage() || impl.is_wrapped_number() || impl.is_python_dispatch() || impl._is_zerotensor() ||
         impl.is_nested();
}

// No recording holds for a storage that was freed or shrunk, so the router gets the call and
// declines it. `lacks_memory` in `torch_private/tensors.py` makes the same test.
inline bool lacks_memory(const c10::TensorImpl& impl) {
  const at::IntArrayRef shape = impl.sizes(), strides = impl.strides();
  int64_t end = impl.storage_offset() + 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) end += (shape[dim] - 1) * strides[dim];
  const c10::Storage& storage = impl.unsafe_storage();
  return (!storage.data() || end * impl.itemsize() > storage.nbytes()) && impl.numel() != 0;
}

// `Reader` derives from this. It is told each `word` and `number`, the `place` of each tensor, and
// each `long_list`.
template <class Reader>
class Arguments {
 public:
  bool has_names = false;

  // The next argument, which must outlive the reader.
  template <class Value>
  void take(const Value& argument) {
    add(argument);
    op.sizes >>= 1;
  }

  // Whether the gate can tell this call from others.
  bool is_distinct() const { return is_known && !has_names; }

 protected:
  // What `Context` tells a plan of torch's modes.
  void start(Reading reading) {
    op = reading;
    const auto dtype = static_cast<int64_t>(c10::get_default_dtype_as_scalartype());
    say({dtype << 2 | at::globalContext().deterministicAlgorithms() << 1 | (op.is_composite && autocast_is_on())});
  }

 private:
  enum Tag : int64_t { kNone, kTensor, kSize, kInteger, kBool, kReal, kString, kList };
  Reading op;
  bool is_known = true;
  LongList first_list;

  Reader& reader() { return static_cast<Reader&>(*this); }

  void say(std::initializer_list<int64_t> words) {
    for (int64_t word : words) reader().word(word);
  }

  void add(const c10::IValue& value) {
    if (value.isNone()) {
      say({kNone});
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
      say({kString, static_cast<int64_t>(text.size())});
      for (char letter : text) say({letter});
    } else if (op.has_long_lists && value.isTensorList()) {
      add_long(value.toListRef());
    } else if (value.isList()) {
      add(value.toListRef());
    } else {
      is_known = false;
    }
  }

  [[gnu::noinline]] void add_long(LongList list) {
    say({kList, !list.empty()});
    for (const c10::IValue& item : list) {
      const c10::TensorImpl& impl = *item.toTensor().unsafeGetTensorImpl();
      has_names |= is_named(item.toTensor());
      if (is_unreadable(impl) || impl.is_neg() || lacks_memory(impl)) is_known = false;
    }
    if (list.empty() || !is_known) return;
    if (first_list.empty()) first_list = list;
    reader().long_list(list);
    add(list.front().toTensor());
    for (int64_t number : summarise(list, first_list)) reader().number(number);
  }

  void add(int64_t value) {
    if (op.sizes & 1) return say({kSize}), reader().number(value);
    say({kInteger, value});
  }

  void add(bool value) { say({kBool, value}); }

  void add(double value) { say({kReal}), reader().number(std::bit_cast<int64_t>(value)); }

  void add(const at::ITensorListRef& list) {
    say({kList, static_cast<int64_t>(list.size())});
    for (const at::Tensor& tensor : list) add(tensor);
  }

  void add(const c10::SymInt& size) { size.is_heap_allocated() ? void(is_known = false) : add(size.as_int_unchecked()); }
  void add(const c10::List<std::optional<at::Tensor>>& list) { add(c10::ArrayRef<c10::IValue>(list.impl_->list)); }

  // Any other type holds no tensor, so it can be read as the dispatcher would box it.
  template <class Value>
  void add(const Value& value) {
    if constexpr (std::is_constructible_v<c10::IValue, const Value&>) return add(c10::IValue(value));
    is_known = false;
  }

  template <class Item>
  void add(c10::OptionalArrayRef<Item> list) {
    list ? add(*list) : say({kNone});
  }

  template <class Value>
  void add(const std::optional<Value>& value) {
    value ? add(*value) : say({kNone});
  }

  template <size_t kLength>
  void add(const std::array<bool, kLength>& mask) {
    add(c10::ArrayRef<bool>(mask));
  }

  template <class Item>
  void add(c10::ArrayRef<Item> list) {
    say({kList, static_cast<int64_t>(list.size())});
    for (const Item& item : list) add(item);
  }

  [[gnu::noinline, gnu::flatten]] void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return say({kNone});
    has_names |= is_named(tensor);
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (is_unreadable(impl)) [[unlikely]] {
      if (!is_number(tensor)) return void(is_known = false);
      int64_t bits;
      std::memcpy(&bits, impl.data(), sizeof bits);
      return say({tensor.scalar_type() == at::kLong ? kSize : kReal}), reader().number(bits);
    }
    say({kTensor, static_cast<int64_t>(impl.key_set().raw_repr()), static_cast<int64_t>(tensor.scalar_type()),
         impl.device().index(), impl.dim()});
    if (op.is_composite) [[unlikely]] say({derivatives_of(tensor)});
    const int64_t address = address_of(impl);
    reader().place(tensor, address, reinterpret_cast<int64_t>(impl.unsafe_storage().unsafeGetStorageImpl()));
    reader().number(int64_t{1} << std::countr_zero(address | kAlignment));
    for (int64_t size : impl.sizes()) reader().number(size);
    for (int64_t stride : impl.strides()) reader().number(stride);
    if (lacks_memory(impl)) [[unlikely]] is_known = false;
  }
};

}  // namespace gate
