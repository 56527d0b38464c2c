// A memo of the Python router's answers, which stands before it in a dispatcher slot.
//
// The gate decides nothing. A call that no recording covers goes to the router, which may then tell
// it the answer, with the steps and guards that led there. Later calls that pass those guards stay
// out of Python. Any change of switches or settings starts a new epoch, which forgets every answer.
//
// The `extern "C"` functions are called through ctypes by `slot.py` and `link.py`.

#include "memo.h"
#include "typed.h"

namespace gate {

std::mutex gates_mutex;
std::vector<Gate*> gates;

// The call that this thread has passed to the router. Routed calls nest, so these form a stack.
struct Question {
  static inline thread_local Question* current = nullptr;
  Gate* gate;
  uint64_t epoch;
  std::string_view signature;  // empty if no recording is wanted
  c10::ArrayRef<int64_t> inputs;
  c10::ArrayRef<size_t> places;
  Question* outer = std::exchange(current, this);
  ~Question() { current = outer; }

  static const Question* to(const Gate* gate) { return current && current->gate == gate ? current : nullptr; }
};

struct Boxed : Entrance {
  bool replays;
  Boxed(Gate* gate, bool replays) : Entrance(gate), replays(replays) {}

  static c10::KernelFunction make(Gate* gate, bool replays) {
    auto functor = std::make_unique<Boxed>(gate, replays);
    return c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::move(functor)));
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (reading.is_composite && !is_plain(keys, gate->key)) return gate->previous.callBoxed(op, keys, stack);
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    if (screen.stops_boxed(arguments) ||
        (!arguments.empty() && arguments[0].isTensor() && declines_as_small(arguments[0].toTensor()))) {
      return gate->previous.callBoxed(op, keys, stack);
    }
    Call call(reading);
    for (const c10::IValue& argument : arguments) call.take(argument);
    const size_t inputs = call.registers.size();
    Results results;
    const Outcome outcome = call.has_names ? Outcome::kDeclined : gate->answer(call, replays ? &results : nullptr);
    if (outcome == Outcome::kDeclined) return gate->previous.callBoxed(op, keys, stack);
    if (outcome == Outcome::kReplayed) {
      torch::jit::drop(*stack, arguments.size());
      for (size_t number = 0; number < results.size(); ++number) {
        const bool is_list = op.schema().returns()[number].type()->kind() == c10::TypeKind::ListType;
        stack->push_back(is_list ? c10::IValue(first_of_each_row(results[number])) : std::move(results[number]));
      }
      return;
    }
    const auto signature = outcome == Outcome::kUnknown ? call.signature() : std::string_view();
    const Question question{gate, epoch.load(), signature, {call.registers.data(), inputs}, call.places};
    gate->router->callBoxed(*gate->router_op, keys, stack);
  }
};

}  // namespace gate

using namespace gate;

#pragma GCC visibility push(default)
extern "C" {

const char* gate_typed_ops = GATE_TYPED_NAMES;  // which `build.py` reads from the file

// Declined calls go to `previous`, or if that is null, to the kernel now in the slot. A gate is never
// freed, because a call may be inside it.
Gate* gate_create(const char* name, const char* overload, const char* key_name, bool is_composite, bool has_long_lists,
                  uint64_t sizes, const c10::SafeKernelFunction* previous) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto key = c10::parseDispatchKey(key_name);
  const std::lock_guard lock(gates_mutex);
  const Reading reading{sizes, is_composite, has_long_lists};
  return gates.emplace_back(new Gate{op, previous ? *previous : op.getComputedKernelForDispatchKey(key), key, reading});
}

// Enter the slot. The router is the kernel of another op, which has the same signature.
void gate_install(Gate* gate, const char* router_name) {
  gate->router_op = c10::Dispatcher::singleton().findSchemaOrThrow(router_name, "");
  gate->router = gate->router_op->getComputedKernelForDispatchKey(gate->key);
  gate->asking = Boxed::make(gate, false);
  const auto typed = typed_kernel(gate);
  {
    const std::lock_guard lock(gate->mutex);
    gate->kernel = typed.value_or(Boxed::make(gate, true));
    gate->entrance = static_cast<Entrance*>(gate->kernel.boxed_kernel_func_.getFunctor());
  }
  gate->registration = gate->put_in_slot(gate->kernel, typed ? "native-ops gate, typed" : "native-ops gate");
}

// Lay the kernel that we replaced on top of the gate. The dispatcher then calls the very function that
// it would without us. With `is_sham` it is the gate's own kernel, and the process moves just as much.
int gate_cover(Gate* gate, bool is_sham) {
  const c10::KernelFunction* kernel = is_sham ? &gate->kernel : function_of(gate->previous);
  if (kernel) gate->cover = gate->put_in_slot(*kernel, "native-ops cover");
  return kernel != nullptr;
}

void gate_uncover(Gate* gate) { gate->cover.reset(); }

void gate_remove(Gate* gate) {
  gate->cover.reset();
  gate->registration.reset();
  const std::lock_guard lock(gates_mutex);
  std::erase(gates, gate);
}

void gate_forget() {
  ++epoch;  // first, so that an answer on its way is either refused or dropped below
  const std::lock_guard lock(gates_mutex);
  for (Gate* gate : gates) {
    const std::lock_guard own(gate->mutex);
    if (gate->entrance) gate->entrance->declined_below = 0;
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
  gate->entrance->declined_counter = counter;
  gate->entrance->declined_below = elements;
}

void gate_screen(Gate* gate, uint64_t* counter, int64_t below, int64_t follows_from, uint64_t dtypes, bool downcasts,
                 bool numbers, bool is_on) {
  gate->entrance->screen.set(counter, below, follows_from, dtypes, downcasts, numbers, is_on);
}

// `words` is the inputs as Python read them, the steps, and the answer.
void gate_remember(Gate* gate, const int64_t* words, int64_t length) {
  const Question* question = Question::to(gate);
  Reader in(words);
  if (!question || question->signature.empty() || !question->inputs.equals(in.list<int64_t>())) return;
  auto recording = std::make_unique<Recording<Answer>>(in.list<Step>(), question->inputs.size(), question->places);
  recording->answer = std::make_shared<const Answer>(in.rest(words + length));

  const std::lock_guard lock(gate->mutex);
  if (question->epoch != epoch) return;
  gate->insert(question->signature, std::move(recording));
}

}  // extern "C"
#pragma GCC visibility pop
