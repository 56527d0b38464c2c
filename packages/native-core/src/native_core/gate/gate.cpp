// A memo of the Python router's answers, which lies just above it in a dispatcher slot.
//
// The gate decides nothing. A call that no recording covers goes to the router, which may then tell
// it the answer, with the steps and guards that led there. Later calls that pass those guards stay
// out of Python. Any change of switches or settings starts a new epoch, which forgets every answer.
//
// The `extern "C"` functions are called through ctypes by `slot.py` and `link.py`.

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "program.h"
#include "typed.h"

namespace gate {

struct Answer {
  enum Kind : int64_t { kDecline, kReplay, kAskRouter } kind;  // `slot.py` has the same list
  std::vector<uint64_t*> counters;
  std::optional<Program> program;

  explicit Answer(Reader& in) : kind(static_cast<Kind>(in.next())), counters(in.list<uint64_t*>()) {
    if (kind == kReplay) program.emplace(in);
  }
};

void count(uint64_t* counter) {
  std::atomic_ref(*counter).fetch_add(1, std::memory_order_relaxed);
}

// A plan that pins a size has a recording for every length, so the memo is bounded.
constexpr size_t kMostRecordings = 4096;

std::atomic<uint64_t> epoch{1};

struct Gate {
  c10::OperatorHandle op;
  c10::DispatchKey key;
  uint64_t sizes;
  c10::SafeKernelFunction previous;
  std::optional<c10::SafeKernelFunction> router;
  c10::KernelFunction boxed;
  std::optional<c10::RegistrationHandleRAII> registration;

  std::atomic<int64_t> declined_below{0};  // elements of the first argument
  std::atomic<uint64_t*> declined_counter{nullptr};

  std::mutex mutex;  // guards the rest and the stores above, and is never held across a call
  std::unordered_map<std::string, std::unique_ptr<Recording<Answer>>> recordings;
  size_t recorded = 0;

  bool declines_as_small(const at::Tensor& x) {
    if (x.numel() >= declined_below.load(std::memory_order_acquire)) return false;
    count(declined_counter.load(std::memory_order_relaxed));
    return true;
  }

  std::shared_ptr<const Answer> find(const std::string& signature, Registers& registers) {
    const std::lock_guard lock(mutex);
    const auto found = recordings.find(signature);
    return found == recordings.end() ? nullptr : found->second->find(registers);
  }

  void drop_recordings() {
    recordings.clear();
    recorded = 0;
  }
};

std::mutex gates_mutex;
std::vector<Gate*> gates;

// The call that this thread has passed to the router. Routed calls nest, so these form a stack.
struct Question {
  static inline thread_local Question* current = nullptr;
  Gate* gate;
  uint64_t epoch;
  std::string signature;  // empty if no recording is wanted
  c10::ArrayRef<int64_t> inputs;
  Question* outer = std::exchange(current, this);
  ~Question() { current = outer; }

  static const Question* to(const Gate* gate) { return current && current->gate == gate ? current : nullptr; }
};

struct Boxed : c10::OperatorKernel {
  Gate* gate;
  explicit Boxed(Gate* gate) : gate(gate) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (!arguments.empty() && arguments[0].isTensor() && gate->declines_as_small(arguments[0].toTensor())) {
      return gate->previous.callBoxed(op, keys, stack);
    }
    const uint64_t now = epoch.load();
    Call call(arguments, gate->sizes);
    if (call.has_names) return gate->previous.callBoxed(op, keys, stack);

    const size_t inputs = call.registers.size();
    std::string signature = call.signature();
    const auto answer = gate->find(signature, call.registers);
    if (answer && answer->kind == Answer::kAskRouter) {
      signature.clear();
    } else if (answer && (!answer->program || answer->program->replay(call, *stack, arguments.size()))) {
      for (uint64_t* counter : answer->counters) count(counter);
      if (!answer->program) gate->previous.callBoxed(op, keys, stack);
      return;
    }
    const Question question{gate, now, std::move(signature), {call.registers.data(), inputs}};
    gate->router->callBoxed(op, keys, stack);
  }
};

c10::KernelFunction kernel_of(Gate* gate) {
  const c10::KernelFunction* previous = function_of(gate->previous);
  // Only aten's ops are sure to have a C++ signature to compare with, and none listed has a SymInt.
  if (!previous || gate->sizes || gate->op.operator_name().getNamespace() != "aten") return gate->boxed;
  const auto choose = [=](const at::Tensor& x) -> const c10::KernelFunction& {
    return gate->declines_as_small(x) ? *previous : gate->boxed;
  };
  return TypedKernel(gate->op, choose).found.value_or(gate->boxed);
}

}  // namespace gate

using namespace gate;

#pragma GCC visibility push(default)
extern "C" {

// Note the kernel now in a slot, as the one that declined calls go to. A gate is never freed,
// because a call may be inside it.
Gate* gate_create(const char* name, const char* overload, const char* key_name, uint64_t sizes) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto key = c10::parseDispatchKey(key_name);
  const std::lock_guard lock(gates_mutex);
  return gates.emplace_back(new Gate{op, key, sizes, op.getComputedKernelForDispatchKey(key)});
}

// Take the kernel now in the slot to be the router, and lie on top of it.
void gate_install(Gate* gate) {
  gate->router = gate->op.getComputedKernelForDispatchKey(gate->key);
  gate->boxed = c10::KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<Boxed>(gate)));
  gate->registration = c10::Dispatcher::singleton().registerImpl(
      gate->op.operator_name(), gate->key, kernel_of(gate), std::nullopt, nullptr, "native-ops gate");
}

void gate_remove(Gate* gate) {
  gate->registration.reset();
  const std::lock_guard lock(gates_mutex);
  std::erase(gates, gate);
}

void gate_forget() {
  ++epoch;  // first, so that an answer on its way is either refused or dropped below
  const std::lock_guard lock(gates_mutex);
  for (Gate* gate : gates) {
    const std::lock_guard own(gate->mutex);
    gate->declined_below = 0;
    gate->drop_recordings();
  }
}

// The number of a dtype, such as "float32", or -1.
int gate_dtype(const char* name) {
  for (int type = 0; type < static_cast<int>(at::ScalarType::Undefined); ++type) {
    try {
      if (c10::getDtypeNames(static_cast<at::ScalarType>(type)).first == name) return type;
    } catch (const std::exception&) {  // one with no name in Python
    }
  }
  return -1;
}

int gate_is_asking(Gate* gate) {
  const Question* question = Question::to(gate);
  return question && !question->signature.empty();
}

void gate_decline_below(Gate* gate, uint64_t* counter, int64_t elements) {
  const Question* question = Question::to(gate);
  const std::lock_guard lock(gate->mutex);
  if (!question || question->epoch != epoch) return;
  gate->declined_counter = counter;
  gate->declined_below = elements;
}

// `words` is the inputs as Python read them, the steps, and the answer.
void gate_remember(Gate* gate, const int64_t* words) {
  const Question* question = Question::to(gate);
  Reader in(words);
  if (!question || question->signature.empty() || !question->inputs.equals(in.list<int64_t>())) return;
  auto recording = std::make_unique<Recording<Answer>>();
  recording->steps = in.list<Step>();
  recording->answer = std::make_shared<const Answer>(in);

  const std::lock_guard lock(gate->mutex);
  if (question->epoch != epoch) return;
  if (gate->recorded++ == kMostRecordings) gate->drop_recordings();
  Recording<Answer>::insert(gate->recordings[question->signature], std::move(recording));
}

}  // extern "C"
#pragma GCC visibility pop
