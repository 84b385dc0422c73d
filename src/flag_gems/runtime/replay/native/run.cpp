#include "run.h"

#include <ATen/EmptyTensor.h>

#include <array>

namespace gems {
namespace {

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
    const auto [source, index, value] = step.parameters[i];
    pointers[i] = &values[i];  // a 32-bit parameter reads the low half
    switch (source) {
      case kPointer: values[i] = reinterpret_cast<int64_t>(call.operands[index].address) + value; break;
      case kNumberAsInteger: values[i] = call.operands[index].number; break;
      case kNumberAsFloat: values[i] = std::bit_cast<int64_t>(call.operands[index].as_float()); break;
      case kRandom: values[i] = random[value]; break;
      case kDescriptor: {
        pointers[i] = &maps[described];
        const int64_t* words = step.descriptors[described++].words.data();
        const char* error = driver.encode_descriptor(words, call.operands[index].address + value, pointers[i]);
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
  if (result.kind == Result::kTensor) return *call.operands[result.values[0]].tensor;
  if (result.kind == Result::kInteger) return result.values[0];
  if (result.kind == Result::kUndefined) return at::Tensor();
  c10::List<at::Tensor> tensors;
  for (const int64_t index : result.values) tensors.push_back(*call.operands[index].tensor);
  return tensors;
}

}  // namespace

void run(const Plan& plan, Call& call, Stack* stack, size_t arguments) {
  struct DeviceGuard {
    int wanted, before = driver.exchange_device(wanted);
    ~DeviceGuard() {
      if (before != wanted) driver.exchange_device(before);
    }
  } const guard{plan.device};
  c10::SmallVector<at::Tensor, 6> buffers;
  buffers.reserve(plan.buffers.size());  // operands point into it
  for (const Buffer& buffer : plan.buffers) {
    const at::Tensor& tensor = buffers.emplace_back(allocate(buffer));
    call.operands.push_back({.tensor = &tensor, .address = static_cast<char*>(tensor.mutable_data_ptr())});
  }
  int64_t random[4] = {};
  if (!plan.random.empty()) {
    void* generator = plan.random[0] < 0 ? reinterpret_cast<void*>(plan.random[1]) : call.operands[plan.random[0]].address;
    driver.reserve_random(generator, plan.random[2], random);
  }
  void* stream = driver.current_stream(plan.device);
  for (const Launch& step : plan.launches) launch(step, call, random, stream);
  for (const int64_t index : plan.bumps) {
    if (const at::Tensor& tensor = *call.operands[index].tensor; !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
  c10::SmallVector<c10::IValue, 4> results;
  for (const Result& result : plan.results) results.push_back(result_of(result, call));
  stack->resize(stack->size() - arguments);
  for (c10::IValue& result : results) stack->push_back(std::move(result));
}

}  // namespace gems
