// The process-wide settings that a plan may depend on.
#pragma once

#include <cstdint>

namespace gems {

// Those named by `mask`, packed. The order is that of ambient.READERS.
int64_t read_ambient(int64_t mask, bool routes);

}  // namespace gems
