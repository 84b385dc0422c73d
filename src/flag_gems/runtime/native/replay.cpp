// One boxed kernel for every op. It keys the stack, finds the plan and replays it; on a miss it asks Python.
//
// Nothing here is ever freed, and the kernel has no state of its own, so that another thread may be inside it while
// it is unregistered or while the process exits. No lock is held during a call into Python.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <array>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "driver.h"
#include "key.h"
#include "plan.h"

namespace gems {
namespace {

using Stack = std::vector<c10::IValue>;

// Filled by the `plan` hook through gems_answer and gems_fail. Left empty if the user interrupted planning.
struct Answer {
  std::shared_ptr<Plan> plan;
  std::string error;
};

struct Setup {  // as in launcher.py
  const GemsDriver* driver;  // or null
  void (*plan)(int64_t op, const int64_t* key, int64_t key_size, const int64_t* numbers, int64_t slots, Answer*);
  void (*explain)(int64_t* tally, int64_t has_stock, Answer*);  // why a declined call raises
  void (*log)(int64_t* tally);
  void (*interrupt)();
  const char* dispatch_key;
  int64_t most_keys, most_plans_per_key;
};

struct Op {
  c10::OperatorHandle handle;
  int64_t number;
  Words roles, written;  // by argument
  int64_t* overlap_tally;
  std::optional<c10::RegistrationHandleRAII> registration = {};
  std::atomic<const c10::KernelFunction*> stock = {};
  std::mutex mutex = {};  // for the plans
  std::unordered_map<Key, std::vector<std::shared_ptr<const Plan>>, KeyHash> plans = {};
};

enum Policy { kFastest, kTriton, kStrict };

Setup setup;
GemsDriver driver;
c10::DispatchKey dispatch_key;
c10::DeviceType device_type;
std::array<std::atomic<Op*>, 16384> ops;  // open addressing, by the operator's entry in the dispatcher
std::atomic<int64_t> cached_keys;
std::atomic<int> policy;
std::atomic<bool> is_recording, python_is_gone;
thread_local int stock_depth;

std::atomic<Op*>& entry_for(const c10::OperatorHandle& handle) {
  size_t at = std::hash<c10::OperatorHandle>()(handle) * 0x9E3779B97F4A7C15ull >> 50;
  while (ops[at] && !(ops[at].load()->handle == handle)) at = (at + 1) % ops.size();
  return ops[at];
}

// Reaches into the dispatcher, because the public getComputedKernelForDispatchKey leaks a token on every call, and
// its result stops working if the kernel's owner unregisters it. A plain copy shares the kernel's functor.
const c10::KernelFunction* current_kernel(const Op& op) {
  if (!op.handle.hasComputedKernelForDispatchKey(dispatch_key)) return nullptr;
  const c10::KernelFunction& now = op.handle.operatorDef_->op.lookup(c10::DispatchKeySet(dispatch_key));
  const c10::KernelFunction* before = op.stock;
  const bool is_same = before && before->_equalsBoxedAndUnboxed(now) && before->boxed_kernel_func_.getFunctor() == now.boxed_kernel_func_.getFunctor();
  return is_same ? before : new c10::KernelFunction(now);
}

// The settings named by `mask`, packed. The order is that of ambient.READERS.
int64_t read_ambient(int64_t mask) {
  const at::Context& context = at::globalContext();
  const auto allows_tf32 = [&](at::Float32Op op) {
    return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  int64_t packed = 0;
  if (mask & 1) packed |= policy == kFastest;
  if (mask & 2) packed |= static_cast<int64_t>(c10::get_default_dtype_as_scalartype()) << 8;
  if (mask & 4) packed |= context.deterministicAlgorithms() << 2;
  if (mask & 8) packed |= allows_tf32(at::Float32Op::MATMUL) << 3;
  if (mask & 16) packed |= allows_tf32(at::Float32Op::CONV) << 4;
  return packed;
}

bool holds(const Plan& plan, const Call& call) {
  for (const Guard& guard : plan.guards) {
    const Slot& slot = call.slots[guard.slot];
    const bool inside = slot.is_float ? guard.low <= slot.as_float() && slot.as_float() <= guard.high
                                      : guard.integer_low <= slot.number && slot.number <= guard.integer_high;
    if (inside != static_cast<bool>(guard.inside)) return false;
  }
  return !plan.ambient_mask || read_ambient(plan.ambient_mask) == plan.ambient;
}

void forget_plans() {
  cached_keys = 0;
  for (const auto& entry : ops) {
    if (Op* op = entry) {
      const std::lock_guard lock(op->mutex);
      op->plans = {};
    }
  }
}

std::shared_ptr<const Plan> find_plan(Op& op, const Call& call) {
  const std::lock_guard lock(op.mutex);
  if (const auto found = op.plans.find(call.key); found != op.plans.end()) {
    for (const auto& plan : found->second) {
      if (holds(*plan, call)) return plan;
    }
  }
  return nullptr;
}

std::shared_ptr<const Plan> make_plan(Op& op, const Call& call) {
  if (python_is_gone) return nullptr;
  Key numbers;
  for (const Slot& slot : call.slots) numbers.push_back(slot.number);
  Answer answer;
  setup.plan(op.number, call.key.data(), std::ssize(call.key), numbers.data(), std::ssize(numbers), &answer);
  TORCH_CHECK(answer.error.empty(), answer.error);
  if (!answer.plan) {
    setup.interrupt();
    return nullptr;
  }
  answer.plan->ambient = read_ambient(answer.plan->ambient_mask);
  if (cached_keys >= setup.most_keys) forget_plans();
  const std::lock_guard lock(op.mutex);
  auto& plans = op.plans[call.key];
  if (plans.empty()) cached_keys += 1 + std::ssize(call.key) / 32;
  if (std::ssize(plans) == setup.most_plans_per_key) plans.pop_back();
  plans.insert(plans.begin(), answer.plan);
  return answer.plan;
}

void count(int64_t* tally) {
  __atomic_fetch_add(tally, 1, __ATOMIC_RELAXED);
  if (is_recording && !python_is_gone) setup.log(tally);
}

// `tally` is null if there is no plan at all.
void call_stock(Op& op, c10::DispatchKeySet keys, Stack* stack, int64_t* tally, bool is_unsupported) {
  const c10::KernelFunction* stock = op.stock;
  if (!stock || (is_unsupported && policy == kStrict && !stock_depth)) {
    Answer answer{.error = "flag_gems could not plan the call"};
    if (tally && !python_is_gone) setup.explain(tally, stock != nullptr, &answer);
    if (tally && !stock) count(tally);
    TORCH_CHECK_NOT_IMPLEMENTED(!is_unsupported, answer.error);
    TORCH_CHECK(false, answer.error);
  }
  if (tally) count(tally);
  struct Inside {
    Inside() { ++stock_depth; }
    ~Inside() { --stock_depth; }
  } const inside;
  stock->callBoxed(op.handle, keys, stack);
}

// To the composed op with the same arguments that handover.py declares.
void hand_over(const c10::OperatorHandle& handle, Stack* stack) {
  const c10::OperatorName& own = handle.operator_name();
  const std::string name = "flag_gems::_composed_" + own.name.substr(own.name.find("::") + 2);
  c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), own.overload_name.c_str()).callBoxed(stack);
}

bool operands_overlap(const Plan& plan, const Call& call) {
  for (const Overlap& pair : plan.overlaps) {
    const int64_t gap = call.slots[pair.other].address - call.slots[pair.written].address;
    if (-pair.other_bytes < gap && gap < pair.written_bytes && (gap || !pair.may_coincide)) return true;
  }
  return false;
}

at::Tensor allocate(const Buffer& buffer) {
  if (buffer.on_host) return at::detail::empty_strided_cpu(buffer.sizes, buffer.strides, buffer.dtype);
  const auto own = driver.allocator;
  c10::Allocator* allocator = own ? static_cast<c10::Allocator*>(own()) : c10::GetAllocator(device_type);
  const c10::DispatchKeySet keys(dispatch_key);
  return at::detail::empty_strided_generic(buffer.sizes, buffer.strides, allocator, keys, buffer.dtype);
}

void launch(const Launch& step, const Call& call, const int64_t* random, void* stream) {
  struct alignas(128) TensorMap {
    char bytes[128];
  };
  std::array<TensorMap, 16> maps;  // wire.py admits no more
  c10::SmallVector<int64_t, 64> values(step.parameters.size());
  c10::SmallVector<void*, 64> pointers(step.parameters.size());
  size_t described = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const auto [source, slot, value] = step.parameters[i];
    pointers[i] = &values[i];  // a 32-bit parameter reads the low half
    switch (source) {
      case kPointer: values[i] = reinterpret_cast<int64_t>(call.slots[slot].address) + value; break;
      case kNumberAsInteger: values[i] = call.slots[slot].number; break;
      case kNumberAsFloat: values[i] = std::bit_cast<int64_t>(call.slots[slot].as_float()); break;
      case kRandom: values[i] = random[value]; break;
      case kDescriptor: {
        pointers[i] = &maps[described];
        const int64_t* words = step.descriptors[described++].words.data();
        const char* error = driver.encode_descriptor(words, call.slots[slot].address + value, pointers[i]);
        TORCH_CHECK(!error, "flag_gems could not encode a tensor descriptor: ", error);
        break;
      }
      default: values[i] = value;
    }
  }
  const char* error = driver.launch(step.kernel.data(), step.grid.data(), stream, pointers.data());
  TORCH_CHECK(!error, "flag_gems could not launch a kernel: ", error);
}

c10::IValue result_of(const Result& result, const Call& call) {
  if (result.kind == Result::kTensor) return *call.slots[result.values[0]].tensor;
  if (result.kind == Result::kInteger) return result.values[0];
  if (result.kind == Result::kUndefined) return at::Tensor();
  c10::List<at::Tensor> tensors;
  for (const int64_t slot : result.values) tensors.push_back(*call.slots[slot].tensor);
  return tensors;
}

void run(const Plan& plan, Call& call, Stack* stack, size_t arguments) {
  struct DeviceGuard {
    int wanted, before = driver.exchange_device(wanted);
    ~DeviceGuard() {
      if (before != wanted) driver.exchange_device(before);
    }
  } const guard{plan.device};
  c10::SmallVector<at::Tensor, 6> buffers;
  buffers.reserve(plan.buffers.size());  // slots point into it
  for (const Buffer& buffer : plan.buffers) {
    const at::Tensor& tensor = buffers.emplace_back(allocate(buffer));
    call.slots.push_back({.tensor = &tensor, .address = static_cast<char*>(tensor.mutable_data_ptr())});
  }
  int64_t random[4] = {};
  if (!plan.random.empty()) {
    void* generator = plan.random[0] < 0 ? reinterpret_cast<void*>(plan.random[1]) : call.slots[plan.random[0]].address;
    driver.reserve_random(generator, plan.random[2], random);
  }
  void* stream = driver.current_stream(plan.device);
  for (const Launch& step : plan.launches) launch(step, call, random, stream);
  for (const int64_t slot : plan.bumps) {
    if (const at::Tensor& tensor = *call.slots[slot].tensor; !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
  count(plan.tally);
  c10::SmallVector<c10::IValue, 4> results;
  for (const Result& result : plan.results) results.push_back(result_of(result, call));
  stack->resize(stack->size() - arguments);
  for (c10::IValue& result : results) stack->push_back(std::move(result));
}

void replay(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, Stack* stack) {
  Op& op = *entry_for(handle);
  const size_t arguments = op.roles.size();
  const c10::IValue* first = stack->data() + (stack->size() - arguments);
  Call call(device_type);
  for (size_t i = 0; i < arguments; ++i) call.add(first[i], static_cast<Role>(op.roles[i]), op.written[i]);
  auto plan = find_plan(op, call);
  if (!plan) plan = make_plan(op, call);
  if (!plan) return call_stock(op, keys, stack, nullptr, false);
  if (plan->outcome == Plan::kHandOver) return hand_over(handle, stack);
  if (plan->outcome >= Plan::kDecline) return call_stock(op, keys, stack, plan->tally, plan->outcome == Plan::kUnsupported);
  if (plan->outcome == Plan::kResize) {
    const Buffer& layout = plan->buffers[0];
    call.slots[plan->resized].tensor->resize_(layout.sizes).as_strided_(layout.sizes, layout.strides);
    return replay(handle, keys, stack);
  }
  if (operands_overlap(*plan, call)) return call_stock(op, keys, stack, op.overlap_tally, false);
  run(*plan, call, stack, arguments);
}

// Exceptions must not reach ctypes. Returns the message, or null.
template <class Body>
const char* caught(Body body) {
  static thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* gems_start(const Setup* given) {
  return caught([&] {
    setup = *given;
    driver = setup.driver ? *setup.driver : *gems_driver();
    driver.reserve_random = gems_driver()->reserve_random;
    dispatch_key = c10::parseDispatchKey(setup.dispatch_key);
    device_type = c10::dispatchKeyToDeviceType(dispatch_key);
  });
}

// `words` are the roles and then whether each argument is written. The op must be known to exist.
void* gems_declare(const char* name, const char* variant, int64_t number, const int64_t* words, int64_t* overlap_tally) {
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, variant);
  Reader in(words);
  Op* op = new Op{handle, number, in.array(), in.array(), overlap_tally};
  entry_for(handle) = op;
  return op;
}

const char* gems_install(void* const* chosen, int64_t size) {
  return caught([&] {
    for (int64_t i = 0; i < size; ++i) {
      Op& op = *static_cast<Op*>(chosen[i]);
      op.stock = current_kernel(op);
      op.registration = c10::Dispatcher::singleton().registerImpl(
          op.handle.operator_name(), dispatch_key, c10::KernelFunction::makeFromBoxedFunction<&replay>(), std::nullopt,
          nullptr, "flag_gems");
    }
  });
}

void gems_remove(void* const* chosen, int64_t size) {
  for (int64_t i = 0; i < size; ++i) static_cast<Op*>(chosen[i])->registration.reset();
}

void gems_configure(int new_policy, int recording, int exiting) {
  policy = new_policy;
  is_recording = recording;
  python_is_gone = exiting;
}

void gems_forget_plans() { forget_plans(); }

void gems_answer(Answer* answer, const int64_t* words) { answer->plan = std::make_shared<Plan>(Reader(words)); }

void gems_fail(Answer* answer, const char* message) { answer->error = message; }
}
#pragma GCC visibility pop

}  // namespace gems
