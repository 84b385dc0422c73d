#include "templates.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gems {
namespace {

enum Opcode : int64_t {  // as in symbolic.py
  kConstant, kAdd, kSub, kMul, kFloorDiv, kMod, kAnd, kOr, kXor, kShiftLeft, kShiftRight, kGcd, kBitLength,
  kToFloat, kFloatAdd, kFloatSub, kFloatMul, kFloatDiv, kFloor,
  kValue, kEqual, kLess, kLessEqual, kFloatEqual, kFloatLess, kFloatLessEqual,
};

constexpr int64_t kExactInFloat = int64_t{1} << 53;
constexpr size_t kMostTrees = 16;
constexpr int64_t kFreeTraces = 32, kTracesPerInstance = 2;

// With Python's meaning. False where Python would raise, or the result does not fit.
inline bool compute(int64_t opcode, int64_t a, int64_t b, int64_t& result) {
  const double x = std::bit_cast<double>(a), y = std::bit_cast<double>(b);
  const auto integer = [&](int64_t value) { return result = value, true; };
  const auto real = [&](double value) { return integer(std::bit_cast<int64_t>(value)); };
  switch (opcode) {
    case kAdd: return !__builtin_add_overflow(a, b, &result);
    case kSub: return !__builtin_sub_overflow(a, b, &result);
    case kMul: return !__builtin_mul_overflow(a, b, &result);
    case kFloorDiv: return b && a != INT64_MIN && integer(a / b - (a % b && (a ^ b) < 0));
    case kMod: return b && a != INT64_MIN && integer(a % b + (a % b && (a ^ b) < 0 ? b : 0));
    case kAnd: return integer(a & b);
    case kOr: return integer(a | b);
    case kXor: return integer(a ^ b);
    case kShiftLeft: return 0 <= b && b < 63 && !__builtin_mul_overflow(a, int64_t{1} << b, &result);
    case kShiftRight: return 0 <= b && integer(a >> std::min<int64_t>(b, 63));
    case kGcd: return a != INT64_MIN && b != INT64_MIN && integer(std::gcd(a, b));
    case kBitLength: return integer(std::bit_width(a < 0 ? -static_cast<uint64_t>(a) : static_cast<uint64_t>(a)));
    case kToFloat: return -kExactInFloat < a && a < kExactInFloat && real(static_cast<double>(a));
    case kFloatAdd: return real(x + y);
    case kFloatSub: return real(x - y);
    case kFloatMul: return real(x * y);
    case kFloatDiv: return y != 0 && real(x / y);
    case kFloor: return std::fabs(x) < kExactInFloat && integer(static_cast<int64_t>(std::floor(x)));
    case kValue: return integer(a);
    case kEqual: return integer(a == b);
    case kLess: return integer(a < b);
    case kLessEqual: return integer(a <= b);
    case kFloatEqual: return integer(x == y);
    case kFloatLess: return integer(x < y);
    case kFloatLessEqual: return integer(x <= y);
    default: return false;
  }
}

// The template of the tree whose guards all pass. Its program's results are then in `registers`.
const Template* follow(const Template* current, Registers& registers, size_t inputs) {
  registers.resize_for_overwrite(inputs + current->program.size());
  for (size_t at = 0; at < current->program.size(); ++at) {
    const auto [opcode, a, b, outcome] = current->program[at];
    int64_t result = a;
    if (opcode != kConstant && !compute(opcode, registers[a], registers[b], result)) return nullptr;
    registers[inputs + at] = result;
    if (opcode >= kValue && result != outcome) {
      const auto branch = current->branches.find({at, result});
      if (branch == current->branches.end()) return nullptr;
      current = branch->second.get();
      registers.resize_for_overwrite(inputs + current->program.size());
    }
  }
  return current;
}

// False if the programs do not part at the outcome of a guard.
bool graft(Template& tree, std::unique_ptr<Template>& added) {
  const auto [old, fresh] = std::ranges::mismatch(tree.program, added->program);
  if (old == tree.program.end() || fresh == added->program.end()) return false;
  if (old->opcode != fresh->opcode || old->a != fresh->a || old->b != fresh->b) return false;
  auto& branch = tree.branches[{old - tree.program.begin(), fresh->outcome}];
  if (branch) return graft(*branch, added);
  branch = std::move(added);
  return true;
}

}  // namespace

std::shared_ptr<Plan> read_plan(const int64_t* words) { return std::make_shared<Plan>(Reader(words)); }

std::shared_ptr<Plan> Family::instantiate(Registers& registers, c10::function_ref<bool(const Plan&)> holds) {
  const size_t inputs = registers.size();
  for (const auto& tree : trees_) {
    const Template* found = follow(tree.get(), registers, inputs);
    if (!found || !holds(*found->example)) continue;
    c10::SmallVector<int64_t, 256> words(found->words.begin(), found->words.end());
    for (const auto [position, source] : found->patches) words[position] = registers[source];
    auto plan = read_plan(words.data());
    plan->ambient = found->example->ambient;
    ++instances_;
    return plan;
  }
  registers.resize(inputs);
  return nullptr;
}

bool Family::is_worth_tracing(const Registers& sizes) {
  const bool have_changed = !last_sizes_.empty() && !std::ranges::equal(sizes, last_sizes_);
  last_sizes_.assign(sizes.begin(), sizes.end());
  const bool is_worth = have_changed && traces_ < kFreeTraces + kTracesPerInstance * instances_;
  traces_ += is_worth;
  return is_worth;
}

void Family::add(std::unique_ptr<Template> added) {
  for (const auto& tree : trees_) {
    if (graft(*tree, added)) return;
  }
  if (trees_.size() == kMostTrees) trees_.pop_back();
  trees_.push_back(std::move(added));
}

}  // namespace gems
