// Carrying out a plan: allocating, launching and returning.
#pragma once

#include <memory>

#include "driver.h"
#include "key.h"
#include "plan.h"

namespace gems {

using Stack = std::vector<c10::IValue>;

// Set once, by gems_start.
inline GemsDriver driver;
inline c10::DispatchKey dispatch_key;
inline c10::DeviceType device_type;

// Replaces the last `arguments` values of the stack with the results.
void run(const Plan& plan, Call& call, Stack* stack, size_t arguments);

}  // namespace gems
