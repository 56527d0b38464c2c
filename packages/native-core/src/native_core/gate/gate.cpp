// A memo of the Python router's answers, which lies just above it in a dispatcher slot.
//
// The gate decides nothing. A call that it has not seen goes to the router, which may then tell it
// the answer: a decline, or a launch to replay. Later calls with the same signature stay out of
// Python. Any change of switches or settings starts a new epoch, which forgets every answer.
//
// The `extern "C"` functions are called through ctypes by `link.py`.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <string>
#include <unordered_map>

namespace {

// One argument in the calling convention of tvm-ffi.
struct Argument {
  int32_t type;
  int32_t padding;
  int64_t value;
};
constexpr int32_t kInt = 1, kFloat = 3;
using Launch = int (*)(void*, const Argument*, int32_t, Argument*);
using CurrentStream = int32_t (*)(int32_t device, void** stream);

// Where an argument's value comes from. `link.py` has the same list.
enum Source : int64_t { kInteger, kReal, kTable, kStream, kInput, kBuffer };

struct Buffer {
  std::vector<int64_t> shape;
  at::ScalarType dtype;
};

struct Answer {
  std::vector<uint64_t*> counters;
  Launch launch = nullptr;  // none for a decline
  CurrentStream stream = nullptr;
  std::vector<Buffer> buffers;  // the outputs, then any scratch
  std::vector<std::pair<Source, int64_t>> arguments;
  std::vector<int64_t> table;
};

void count(uint64_t* counter) {
  std::atomic_ref(*counter).fetch_add(1, std::memory_order_relaxed);
}

// A growing sequence has a new signature for every length, so the memo is bounded.
constexpr size_t kMostAnswers = 4096;

std::atomic<uint64_t> epoch{1};

struct Gate {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  c10::SafeKernelFunction previous;
  std::optional<c10::SafeKernelFunction> router;
  std::optional<c10::RegistrationHandleRAII> registration;

  std::mutex mutex;  // guards the rest, and is never held across a call
  uint64_t answers_epoch = 0;
  int64_t declined_below = 0;  // elements of the first argument
  uint64_t* declined_counter = nullptr;
  std::unordered_map<std::string, std::shared_ptr<const Answer>> answers;

  void catch_up(uint64_t now) {
    if (answers_epoch < now) {
      answers.clear();
      declined_below = 0;
      answers_epoch = now;
    }
  }
};

// The call that this thread has passed to the router. Routed calls nest, so these form a stack.
struct Question {
  static inline thread_local Question* current = nullptr;
  Gate* gate;
  uint64_t epoch;
  std::string signature;  // empty if the call has none
  Question* outer = std::exchange(current, this);
  ~Question() { current = outer; }
};

// All that a memoisable plan may depend on. Empty unless the first argument is the only tensor.
std::string signature_of(c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  if (!x.has_storage()) return {};
  c10::SmallVector<int64_t, 32> words{
      static_cast<int64_t>(x.key_set().raw_repr()),
      static_cast<int64_t>(x.scalar_type()),
      static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
      x.device().index(),
      reinterpret_cast<int64_t>(x.const_data_ptr()) & 15,
      x.dim()};
  words.append(x.sizes().begin(), x.sizes().end());
  words.append(x.strides().begin(), x.strides().end());
  for (const c10::IValue& argument : arguments.slice(1)) {
    if (argument.isNone()) {
      words.push_back(-1);
    } else if (argument.isInt()) {
      words.append({-2, argument.toInt()});
    } else if (argument.isBool()) {
      words.append({-3, argument.toBool()});
    } else if (argument.isDouble()) {
      words.append({-4, std::bit_cast<int64_t>(argument.toDouble())});
    } else if (argument.isIntList()) {
      words.push_back(static_cast<int64_t>(argument.toListRef().size()));
      for (const c10::IValue& item : argument.toListRef()) words.push_back(item.toInt());
    } else {
      return {};
    }
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

// Replace the call's arguments with its results. False, with the stack untouched, if the launch
// fails: the router then meets the same failure and knows what to say about it.
bool replay(const Answer& answer, const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const size_t arity = schema.arguments().size();
  const at::Tensor& x = torch::jit::peek(stack, 0, arity).toTensor();
  const c10::DeviceGuard guard(x.device());
  void* stream = nullptr;
  if (answer.stream && answer.stream(x.device().index(), &stream) != 0) return false;

  c10::SmallVector<at::Tensor, 3> buffers;
  for (const Buffer& buffer : answer.buffers) {
    buffers.push_back(at::empty(buffer.shape, at::device(x.device()).dtype(buffer.dtype)));
  }
  c10::SmallVector<Argument, 32> arguments;
  for (auto [source, value] : answer.arguments) {
    const void* address = source == kTable ? answer.table.data() + value
        : source == kStream                ? stream
        : source == kInput                 ? x.const_data_ptr()  // keeps copy-on-write shared
        : source == kBuffer                ? buffers[value].mutable_data_ptr()
                                           : reinterpret_cast<const void*>(value);
    arguments.push_back({source == kReal ? kFloat : kInt, 0, reinterpret_cast<int64_t>(address)});
  }
  Argument result{};
  if (answer.launch(nullptr, arguments.data(), arguments.size(), &result) != 0) return false;

  torch::jit::drop(stack, arity);
  for (size_t i = 0; i < schema.returns().size(); ++i) stack.emplace_back(std::move(buffers[i]));
  return true;
}

// Torch 2.11 has named tensors, which no Python kernel can pass on. Later versions have none.
template <class Tensor>
bool is_named(const Tensor& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

struct Kernel : c10::OperatorKernel {
  Gate* gate;
  explicit Kernel(Gate* gate) : gate(gate) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    for (const c10::IValue& argument : arguments) {
      if (argument.isTensor() && is_named(argument.toTensor())) {
        return gate->previous.callBoxed(op, keys, stack);
      }
    }
    if (arguments.empty() || !arguments[0].isTensor()) {
      const Question unanswerable{nullptr, 0, {}};
      return gate->router->callBoxed(op, keys, stack);
    }

    const uint64_t now = epoch.load();
    std::unique_lock lock(gate->mutex);
    gate->catch_up(now);
    if (arguments[0].toTensor().numel() < gate->declined_below) {
      count(gate->declined_counter);
      lock.unlock();
      return gate->previous.callBoxed(op, keys, stack);
    }
    std::string signature = signature_of(arguments);
    const auto found = gate->answers.find(signature);
    const auto answer = found == gate->answers.end() ? nullptr : found->second;
    lock.unlock();

    if (!answer || (answer->launch && !replay(*answer, op.schema(), *stack))) {
      const Question question{gate, now, std::move(signature)};
      return gate->router->callBoxed(op, keys, stack);
    }
    for (uint64_t* counter : answer->counters) count(counter);
    if (!answer->launch) gate->previous.callBoxed(op, keys, stack);
  }
};

// An answer given under switches that have moved since is dropped.
void remember(Gate* gate, Answer answer, int64_t declined_below) {
  const Question* question = Question::current;
  if (!question || question->gate != gate) return;
  const std::lock_guard lock(gate->mutex);
  if (gate->answers_epoch != question->epoch) return;
  if (declined_below > 0) {
    gate->declined_below = declined_below;
    gate->declined_counter = answer.counters[0];
  } else if (!question->signature.empty()) {
    if (gate->answers.size() >= kMostAnswers) gate->answers.clear();
    gate->answers[question->signature] = std::make_shared<const Answer>(std::move(answer));
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Note the kernel now in a slot, as the one that declined calls go to. A gate is never freed,
// because a call may be inside it.
Gate* gate_create(const char* name, const char* overload, const char* key_name) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto key = c10::parseDispatchKey(key_name);
  return new Gate{op, key, op.getComputedKernelForDispatchKey(key)};
}

// Take the kernel now in the slot to be the router, and lie on top of it.
void gate_install(Gate* gate) {
  gate->router = gate->op.getComputedKernelForDispatchKey(gate->key);
  auto kernel = c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(gate)));
  gate->registration = c10::Dispatcher::singleton().registerImpl(
      gate->op.operator_name(), gate->key, std::move(kernel), std::nullopt, nullptr, "native-ops gate");
}

void gate_remove(Gate* gate) { gate->registration.reset(); }

void gate_forget() { ++epoch; }

// The number of a dtype, such as "float32", or -1.
int gate_dtype(const char* name) {
  for (int type = 0; type <= static_cast<int>(at::kBFloat16); ++type) {
    if (c10::getDtypeNames(static_cast<at::ScalarType>(type)).first == name) return type;
  }
  return -1;
}

void gate_remember_decline(Gate* gate, uint64_t* counter, int64_t below) {
  remember(gate, Answer{{counter}}, below);
}

// `words` is the launch and stream functions, then four lists that each start with their length:
// counters; buffers, as dtype and shape; arguments, as source and value; the table.
void gate_remember_launch(Gate* gate, const int64_t* words) {
  const auto next = [&] { return *words++; };
  const auto list = [&] {
    const int64_t length = next();
    words += length;
    return std::vector<int64_t>(words - length, words);
  };
  Answer answer;
  answer.launch = reinterpret_cast<Launch>(next());
  answer.stream = reinterpret_cast<CurrentStream>(next());
  for (int64_t counter : list()) answer.counters.push_back(reinterpret_cast<uint64_t*>(counter));
  for (int64_t left = next(); left > 0; --left) {
    const auto dtype = static_cast<at::ScalarType>(next());
    answer.buffers.push_back({list(), dtype});
  }
  for (int64_t left = next(); left > 0; --left) {
    const auto source = static_cast<Source>(next());
    answer.arguments.emplace_back(source, next());
  }
  answer.table = list();
  remember(gate, std::move(answer), 0);
}

}  // extern "C"
#pragma GCC visibility pop
