// Replays a `Program` of `plan/program.py`, as `encode.py` wrote it. `runtime/execute.py` is its twin.

#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include <variant>

#include "call.h"

namespace gate {

class Reader {
 public:
  explicit Reader(const int64_t* words) : words(words) {}

  int64_t next() { return *words++; }

  // A list whose items are as many words as they are wide.
  template <class Item>
  c10::ArrayRef<Item> list() {
    const int64_t length = next();
    const auto* first = reinterpret_cast<const Item*>(words);
    words = reinterpret_cast<const int64_t*>(first + length);
    return {first, first + length};
  }

  c10::IntArrayRef rest(const int64_t* end) const { return {words, end}; }

 private:
  const int64_t* words;
};

// Where a number comes from. `encode.py` has the same list.
struct Source {
  enum : int64_t { kInteger, kReal, kIntegerRegister, kRealRegister, kPointer, kTable, kAddresses } kind;
  int64_t value;

  int64_t number(const Registers& registers) const {
    return kind == kIntegerRegister || kind == kRealRegister ? registers[value] : value;
  }
};

template <unsigned kInline = 8>
c10::SmallVector<int64_t, kInline> numbers(c10::ArrayRef<Source> sources, const Call& call) {
  c10::SmallVector<int64_t, kInline> values;
  for (const Source& source : sources) values.push_back(source.number(call.registers));
  return values;
}

struct Buffer {
  at::ScalarType dtype;
  c10::ArrayRef<Source> shape, strides;  // no strides means contiguous
  c10::ArrayRef<Source> within;          // for a part: a slot, and an offset in elements

  explicit Buffer(Reader& in)
      : dtype(at::ScalarType(in.next())), shape(in.list<Source>()), strides(in.list<Source>()), within(in.list<Source>()) {}
};

// One argument in the calling convention of tvm-ffi.
struct Argument {
  enum : int32_t { kInt = 1, kFloat = 3 } type;
  int32_t padding;
  int64_t value;
};

struct Launch {
  int (*entry)(void*, const Argument*, int32_t, Argument*);
  int32_t (*current_stream)(int32_t device, void** stream);
  c10::ArrayRef<Source> arguments, table;

  explicit Launch(Reader& in)
      : entry(reinterpret_cast<decltype(entry)>(in.next())),
        current_stream(reinterpret_cast<decltype(current_stream)>(in.next())),
        arguments(in.list<Source>()),
        table(in.list<Source>()) {}

  [[gnu::flatten]] bool run(const Call& call) const {
    void* stream = nullptr;
    if (current_stream && current_stream(call.tensors[0]->device().index(), &stream) != 0) return false;
    const auto entries = numbers<64>(table, call);
    c10::SmallVector<Argument, 32> given;
    std::vector<int64_t> addresses;
    for (const Source& source : arguments) {
      if (source.kind == Source::kAddresses) [[unlikely]] {
        if (addresses.empty()) addresses = address_table(call.lists);
        given.push_back({Argument::kInt, 0, reinterpret_cast<int64_t>(addresses.data())});
        continue;
      }
      const void* address = source.kind == Source::kTable ? entries.data() + source.value
          : source.kind == Source::kPointer               ? call.tensors[source.value]->const_data_ptr()
                                            : reinterpret_cast<const void*>(source.number(call.registers));
      const bool is_real = source.kind == Source::kReal || source.kind == Source::kRealRegister;
      given.push_back({is_real ? Argument::kFloat : Argument::kInt, 0, reinterpret_cast<int64_t>(address)});
    }
    given.push_back({Argument::kInt, 0, reinterpret_cast<int64_t>(stream)});
    Argument result{};
    return entry(nullptr, given.data(), given.size(), &result) == 0;
  }
};

struct Resize {
  int64_t slot;
  Buffer to;
};

struct Copy {
  int64_t target, source;
};

struct Zero {
  int64_t target;
};

using Results = c10::SmallVector<at::Tensor, 4>;

class Program {
 public:
  explicit Program(Reader& in) : written(in.list<int64_t>()) {
    for (int64_t left = in.next(); left > 0; --left) buffers.emplace_back(in);
    first_update = in.next();
    for (int64_t left = in.next(); left > 0; --left) {
      const int64_t kind = in.next();  // `encode.py` numbers them as the variant does
      if (kind == 0) steps.emplace_back(Launch(in));
      if (kind == 1) steps.emplace_back(Resize{in.next(), Buffer(in)});
      if (kind == 2) steps.emplace_back(Copy{in.next(), in.next()});
      if (kind == 3) steps.emplace_back(Zero{in.next()});
    }
    results = in.list<int64_t>();
  }

  // False if memory or a launch fails: the router then meets the same failure, and knows what to
  // say about it.
  bool replay(Call& call, Results& returned) const {
    const c10::DeviceGuard guard(call.tensors[0]->device());
    c10::SmallVector<at::Tensor, 4> allocated;
    try {
      for (const Buffer& buffer : buffers) allocated.push_back(allocate(buffer, call, allocated));
    } catch (const c10::OutOfMemoryError&) {
      return false;
    }
    for (const at::Tensor& tensor : allocated) call.tensors.push_back(&tensor);
    // A copy-on-write tensor gets memory of its own, which moves every view of its storage.
    for (int64_t slot : written) call.tensors[slot]->storage().mutable_data();
    for (const PlacedList& list : call.lists) {
      if (std::ranges::find(written, list.slot) == written.end()) continue;
      for (const c10::IValue& item : list.tensors) item.toTensor().storage().mutable_data();
    }
    if (!take_steps(call)) return false;
    for (int64_t slot : results) returned.push_back(slot < 0 ? at::Tensor() : *call.tensors[slot]);
    return true;
  }

 private:
  c10::IntArrayRef written;
  c10::SmallVector<Buffer, 3> buffers;
  c10::SmallVector<std::variant<Launch, Resize, Copy, Zero>, 2> steps;
  size_t first_update;
  c10::IntArrayRef results;  // negative for an absent one

  // As aten's own kernels do, and not through the dispatcher, which would take twice as long.
  static at::Tensor allocate(const Buffer& buffer, const Call& call, c10::ArrayRef<at::Tensor> earlier) {
    const c10::Device device = call.tensors[0]->device();
    c10::Allocator* allocator = device.is_cuda() ? at::detail::getCUDAHooks().getCUDADeviceAllocator()
                                                 : c10::GetAllocator(device.type());
    const c10::DispatchKeySet keys(c10::computeDispatchKey(buffer.dtype, c10::kStrided, device));
    const auto shape = numbers(buffer.shape, call);
    if (!buffer.within.empty()) {
      c10::Storage storage = earlier[buffer.within[0].value - call.tensors.size()].storage();
      auto part = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(buffer.dtype));
      part.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
      part.unsafeGetTensorImpl()->set_storage_offset(buffer.within[1].number(call.registers));
      return part;
    }
    if (buffer.strides.empty()) return at::detail::empty_generic(shape, allocator, keys, buffer.dtype, {});
    return at::detail::empty_strided_generic(shape, numbers(buffer.strides, call), allocator, keys, buffer.dtype);
  }

  bool take_steps(const Call& call) const {
    for (const auto& step : steps) {
      if (const auto* launch = std::get_if<Launch>(&step)) {
        if (launch->run(call)) continue;
        const size_t number = &step - steps.data();
        TORCH_CHECK(number <= first_update, "native-ops: a launch failed after an earlier one had overwritten the input");
        return false;
      } else if (const auto* resize = std::get_if<Resize>(&step)) {
        const at::AutoDispatchBelowADInplaceOrView unseen;  // as `execute.py` explains
        const auto shape = numbers(resize->to.shape, call);
        const at::Tensor& tensor = call.tensors[resize->slot]->resize_(shape);
        if (!resize->to.strides.empty()) tensor.as_strided_(shape, numbers(resize->to.strides, call));
      } else if (const auto* copy = std::get_if<Copy>(&step)) {
        call.tensors[copy->target]->copy_(*call.tensors[copy->source]);
      } else {
        call.tensors[std::get<Zero>(step).target]->zero_();
      }
    }
    return true;
  }
};

}  // namespace gate
