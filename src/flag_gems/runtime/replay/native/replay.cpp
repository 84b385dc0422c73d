// One boxed kernel for every op. It keys the stack, finds the plan and replays it; on a miss it asks Python.
//
// Nothing here is ever freed, and the kernel has no state of its own, so that another thread may be inside it while
// it is unregistered or while the process exits. No lock is held during a call into Python.
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "ambient.h"
#include "overlaps.h"
#include "run.h"
#include "stock.h"
#include "templates.h"

namespace gems {
namespace {

// Filled by the `plan` hook, through gems_answer.
struct Answer {
  std::shared_ptr<Plan> plan;
  bool is_transient = false;
  std::unique_ptr<Template> for_other_sizes = {};
};

// Run by the `defer` hook, through gems_run_task.
struct Task {
  std::function<void()> body;
  std::exception_ptr error = {};
};

struct Setup {  // as in launcher.py
  const GemsDriver* driver;  // one that is written in Python, or null
  const char* dispatch_key;
  int64_t most_keys, most_plans_per_key;
};

// One of the ops in launcher.py's _HOOKS. What Python raises in it passes through us as a C++ exception.
class Hook {
 public:
  void find(const char* name) { handle_ = c10::Dispatcher::singleton().findSchemaOrThrow(name, ""); }

  template <class... Arguments>
  [[gnu::noinline]] Stack operator()(Arguments... arguments) const {
    Stack stack{c10::IValue((int64_t)arguments)...};
    handle_->callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
    return stack;
  }

 private:
  std::optional<c10::OperatorHandle> handle_;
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
  std::unordered_map<Key, Family, KeyHash> families = {};  // by `Pattern::key`
};

constexpr int64_t kRetryMilliseconds = 1000;  // as in declines.py
constexpr int64_t kMostTemplateBytes = 32 << 20;
constexpr size_t kLongestPattern = 256;  // longer keys are lists of parameters, whose sizes do not change

enum Policy { kFastest, kTriton, kStrict };

Setup setup;
Hook plan_hook, explain_hook, log_hook, defer_hook;
std::array<std::atomic<Op*>, 16384> ops;  // open addressing, by the operator's entry in the dispatcher
std::atomic<int64_t> cached_keys, template_bytes;
std::atomic<int> policy;
std::atomic<bool> is_recording, python_is_gone;
thread_local int stock_depth;

std::atomic<Op*>& entry_for(const c10::OperatorHandle& handle) {
  size_t at = std::hash<c10::OperatorHandle>()(handle) * 0x9E3779B97F4A7C15ull >> 50;
  while (ops[at] && !(ops[at].load()->handle == handle)) at = (at + 1) % ops.size();
  return ops[at];
}

int64_t milliseconds() {
  using namespace std::chrono;
  return duration_cast<std::chrono::milliseconds>(steady_clock::now().time_since_epoch()).count();
}

bool holds(const Plan& plan, const Call& call) {
  if (plan.deadline && milliseconds() > plan.deadline) [[unlikely]] return false;
  for (const Guard& guard : plan.guards) {
    const Operand& operand = call.operands[guard.index];
    const bool inside = operand.is_float ? guard.low <= operand.as_float() && operand.as_float() <= guard.high
                                      : guard.integer_low <= operand.number && operand.number <= guard.integer_high;
    if (inside != static_cast<bool>(guard.inside)) return false;
  }
  return !plan.ambient_mask || read_ambient(plan.ambient_mask, policy == kFastest) == plan.ambient;
}

void forget_plans(bool with_templates) {
  cached_keys = 0;
  if (with_templates) template_bytes = 0;
  for (const auto& entry : ops) {
    if (Op* op = entry) {
      const std::lock_guard lock(op->mutex);
      op->plans = {};
      if (with_templates) op->families.clear();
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

// With `op.mutex` held.
std::shared_ptr<const Plan> remember(Op& op, const Call& call, std::shared_ptr<const Plan> plan) {
  auto& plans = op.plans[call.key];
  if (plans.empty()) cached_keys += 1 + std::ssize(call.key) / 32;
  if (std::ssize(plans) == setup.most_plans_per_key) plans.pop_back();
  plans.insert(plans.begin(), plan);
  return plan;
}

// From a template if there is one, and else from Python.
[[gnu::noinline]] std::shared_ptr<const Plan> make_plan(Op& op, const Call& call) {
  if (const bool is_full = template_bytes >= kMostTemplateBytes; is_full || cached_keys >= setup.most_keys) forget_plans(is_full);
  Registers registers;
  std::optional<Pattern> pattern;
  if (call.key.size() <= kLongestPattern) pattern.emplace(call.key, registers);
  bool traces = false;
  if (!registers.empty()) {
    const std::lock_guard lock(op.mutex);
    const auto [entry, is_new] = op.families.try_emplace(pattern->key);
    if (is_new) template_bytes += sizeof(*entry) + 8 * pattern->key.size();
    if (auto plan = entry->second.instantiate(registers, [&](const Plan& each) { return holds(each, call); })) {
      return remember(op, call, std::move(plan));
    }
    traces = entry->second.is_worth_tracing(registers);
  }
  if (python_is_gone) return nullptr;
  Key numbers;
  for (const Operand& operand : call.operands) numbers.push_back(operand.number);
  Answer answer;
  const int64_t* inputs = traces ? pattern->inputs.data() : nullptr;
  plan_hook(op.number, call.key.data(), std::ssize(call.key), inputs, numbers.data(), std::ssize(numbers), &answer);
  if (answer.is_transient) return answer.plan;
  answer.plan->ambient = read_ambient(answer.plan->ambient_mask, policy == kFastest);
  if (answer.plan->outcome == Plan::kStillCompiling) answer.plan->deadline = milliseconds() + kRetryMilliseconds;
  const std::lock_guard lock(op.mutex);
  if (auto& made = answer.for_other_sizes) {
    made->example = answer.plan;
    template_bytes += made->bytes();
    op.families[pattern->key].add(std::move(made));
  }
  return remember(op, call, answer.plan);
}

void count(int64_t* tally) {
  __atomic_fetch_add(tally, 1, __ATOMIC_RELAXED);
  if (is_recording && !python_is_gone) log_hook(tally);
}

// `tally` is null if there is no plan at all.
void call_stock(Op& op, c10::DispatchKeySet keys, Stack* stack, int64_t* tally, bool is_unsupported) {
  // Beneath one of our own ops lies its reference, which is only for valid calls.
  const bool is_invalid = tally && !is_unsupported && op.handle.operator_name().name.starts_with("flag_gems::");
  const c10::KernelFunction* stock = is_invalid ? nullptr : op.stock.load();
  if (!stock || (is_unsupported && policy == kStrict && !stock_depth)) {
    const bool can_explain = tally && !python_is_gone;
    const std::string why = can_explain ? explain_hook(tally, stock != nullptr)[0].toStringRef() : "flag_gems could not plan the call";
    if (tally && !stock) count(tally);
    TORCH_CHECK_NOT_IMPLEMENTED(!is_unsupported, why);
    TORCH_CHECK(false, why);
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

// A driver in Python is called through ctypes, which would swallow the exception of a signal's handler.
[[gnu::noinline]] void run_with_signals_deferred(const Plan& plan, Call& call, Stack* stack, size_t arguments) {
  Task task{[&] { run(plan, call, stack, arguments); }};
  defer_hook(&task);
  if (task.error) std::rethrow_exception(task.error);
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
    call.operands[plan->resized].tensor->resize_(layout.sizes).as_strided_(layout.sizes, layout.strides);
    return replay(handle, keys, stack);
  }
  if (operands_overlap(*plan, call)) return call_stock(op, keys, stack, op.overlap_tally, false);
  if (writes_inference_tensor(*plan, call)) return call_stock(op, keys, stack, nullptr, false);
  if (setup.driver && !python_is_gone) [[unlikely]] run_with_signals_deferred(*plan, call, stack, arguments);
  else run(*plan, call, stack, arguments);
  count(plan->tally);
}

// A child must not inherit a mutex that a thread of its parent holds.
thread_local std::vector<std::unique_lock<std::mutex>> held_over_fork;

void before_fork() {
  for (const auto& entry : ops) {
    if (Op* op = entry) held_over_fork.emplace_back(op->mutex);
  }
}

void after_fork() { held_over_fork.clear(); }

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
    plan_hook.find("flag_gems::_native_plan");
    explain_hook.find("flag_gems::_native_explain");
    log_hook.find("flag_gems::_native_log");
    defer_hook.find("flag_gems::_native_defer");
    pthread_atfork(before_fork, after_fork, after_fork);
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

// With `takes_over`, the present kernel is the Python replay, which is about to be removed.
const char* gems_install(void* const* chosen, int64_t size, int takes_over) {
  return caught([&] {
    for (int64_t i = 0; i < size; ++i) {
      Op& op = *static_cast<Op*>(chosen[i]);
      if (op.registration) continue;
      op.stock = takes_over ? covered_kernel(op.handle) : current_kernel(op.handle, op.stock);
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

void gems_forget_plans() { forget_plans(true); }

void gems_answer(Answer* answer, const int64_t* words, int is_transient) { *answer = {read_plan(words), is_transient != 0}; }

void gems_answer_template(Answer* answer, const int64_t* words) { answer->for_other_sizes = std::make_unique<Template>(Reader(words)); }

void gems_run_task(Task* task) {
  try {
    task->body();
  } catch (...) {
    task->error = std::current_exception();
  }
}
}
#pragma GCC visibility pop

}  // namespace gems
