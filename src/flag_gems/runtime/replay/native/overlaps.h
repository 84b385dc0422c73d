// The checks that send a call to stock although it has a plan. See overlaps.py.
#pragma once

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <tuple>

#include "key.h"
#include "plan.h"

namespace gems {

inline bool sweep_finds_overlap(const Plan& plan, const Call& call) {
  std::vector<std::tuple<uintptr_t, int64_t, const Extent*>> sorted;
  sorted.reserve(plan.extents.size());
  for (const Extent& extent : plan.extents) {
    sorted.emplace_back(reinterpret_cast<uintptr_t>(call.operands[extent.operand_index].address), extent.group, &extent);
  }
  std::sort(sorted.begin(), sorted.end());
  uintptr_t end_of_any = 0, end_of_written = 0;
  std::pair<uintptr_t, int64_t> previous{0, -1};
  for (const auto& [address, group, extent] : sorted) {
    if (previous == std::pair(address, group)) continue;
    if (address < (extent->is_written ? end_of_any : end_of_written)) return true;
    previous = {address, group};
    const uintptr_t end = address + extent->bytes;
    end_of_any = std::max(end_of_any, end);
    if (extent->is_written) end_of_written = end;
  }
  return false;
}

inline bool extents_overlap(const Plan& plan, const Call& call) {
  // Never waits: a thread that finds the lock taken, perhaps by a thread from before a fork, does without the cache.
  const std::unique_lock lock(plan.disjoint_mutex, std::try_to_lock);
  if (!lock) return sweep_finds_overlap(plan, call);
  const auto address_of = [&](const Extent& extent) -> const char* { return call.operands[extent.operand_index].address; };
  const auto is_at = [&](const Extent& extent, const char* address) { return address_of(extent) == address; };
  auto& last = plan.last_disjoint;
  if (std::equal(plan.extents.begin(), plan.extents.end(), last.begin(), last.end(), is_at)) return false;
  if (sweep_finds_overlap(plan, call)) return true;
  last.resize(plan.extents.size());
  std::transform(plan.extents.begin(), plan.extents.end(), last.begin(), address_of);
  return false;
}

inline bool operands_overlap(const Plan& plan, const Call& call) {
  for (const Overlap& pair : plan.overlaps) {
    const int64_t gap = call.operands[pair.other].address - call.operands[pair.written].address;
    if (-pair.other_bytes < gap && gap < pair.written_bytes && (gap || !pair.may_coincide)) return true;
  }
  return !plan.extents.empty() && extents_overlap(plan, call);
}

// Stock's foreach ops refuse this outside inference mode.
inline bool writes_inference_tensor(const Plan& plan, const Call& call) {
  if (plan.extents.empty()) return false;
  const auto is_inference = [&](int64_t index) { return call.operands[index].tensor->is_inference(); };
  return std::any_of(plan.bumps.begin(), plan.bumps.end(), is_inference) && !c10::InferenceMode::is_enabled();
}

}  // namespace gems
