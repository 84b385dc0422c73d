#include "ambient.h"

#include <ATen/Context.h>

namespace gems {

int64_t read_ambient(int64_t mask, bool routes) {
  const at::Context& context = at::globalContext();
  const auto allows_tf32 = [&](at::Float32Op op) {
    return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  };
  int64_t packed = 0;
  if (mask & 1) packed |= routes;
  if (mask & 2) packed |= static_cast<int64_t>(c10::get_default_dtype_as_scalartype()) << 8;
  if (mask & 4) packed |= context.deterministicAlgorithms() << 2;
  if (mask & 8) packed |= allows_tf32(at::Float32Op::MATMUL) << 3;
  if (mask & 16) packed |= allows_tf32(at::Float32Op::CONV) << 4;
  if (mask & 32) packed |= context.userEnabledCuDNN() << 5;
  return packed;
}

}  // namespace gems
