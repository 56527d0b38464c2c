// Lists of hundreds of tensors, of which a plan sees only a summary. `plan/lists.py` is the twin.

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <algorithm>
#include <vector>

namespace gate {

using LongList = c10::ArrayRef<c10::IValue>;

// Unlike `data_ptr`, this keeps copy-on-write shared, and places an empty tensor too.
inline int64_t address_of(const c10::TensorImpl& impl) {
  return reinterpret_cast<int64_t>(impl.unsafe_storage().data()) + impl.storage_offset() * impl.itemsize();
}

inline bool are_alike(const at::Tensor& a, const at::Tensor& b) {
  const at::IntArrayRef shape = a.sizes(), p = a.strides(), q = b.strides();
  if (shape != b.sizes()) return false;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] != 1 && p[dim] != q[dim]) return false;
  }
  return true;
}

// The numbers of a `TensorList`, in its order. Each tensor has a storage.
inline std::array<int64_t, 5> summarise(LongList list, LongList first_list) {
  const at::Tensor& first = list.front().toTensor();
  int64_t elements = 0, fewest = first.numel();
  bool is_uniform = true, is_alike = list.size() == first_list.size();
  for (size_t number = 0; number < list.size(); ++number) {
    const at::Tensor& tensor = list[number].toTensor();
    elements += tensor.numel(), fewest = std::min(fewest, tensor.numel());
    is_uniform &= tensor.dtype() == first.dtype() && tensor.device() == first.device() &&
                  tensor.is_non_overlapping_and_dense() &&
                  (address_of(*tensor.unsafeGetTensorImpl()) & (tensor.itemsize() - 1)) == 0;
    is_alike = is_alike && are_alike(tensor, first_list[number].toTensor());
  }
  return {static_cast<int64_t>(list.size()), elements, fewest, is_uniform, is_alike};
}

struct PlacedList {
  int64_t slot;  // of its first tensor, which stands for it
  LongList tensors;
};

// The items that `Addresses` stands for.
inline std::vector<int64_t> address_table(c10::ArrayRef<PlacedList> lists) {
  std::vector<int64_t> table{0};
  table.reserve(1 + (1 + lists.size()) * lists.front().tensors.size());
  for (const c10::IValue& item : lists.front().tensors) table.push_back(table.back() + item.toTensor().numel());
  for (const PlacedList& list : lists) {
    for (const c10::IValue& item : list.tensors) table.push_back(address_of(*item.toTensor().unsafeGetTensorImpl()));
  }
  return table;
}

// A result that is a list: the first element of each row, as a tensor of no dims.
inline c10::List<at::Tensor> first_of_each_row(const at::Tensor& rows) {
  c10::List<at::Tensor> items;
  items.reserve(rows.size(0));
  for (int64_t row = 0; row < rows.size(0); ++row) {
    auto item = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(rows.storage()), rows.key_set(), rows.dtype());
    item.unsafeGetTensorImpl()->set_sizes_contiguous({});
    item.unsafeGetTensorImpl()->set_storage_offset(row * rows.stride(0));
    items.push_back(std::move(item));
  }
  return items;
}

}  // namespace gate
