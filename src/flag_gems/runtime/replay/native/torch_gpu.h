// The parts of a GemsDriver that PyTorch's CUDA and ROCm builds share. They need neither toolkit's headers.
#pragma once

#include <ATen/cuda/PhiloxCudaState.h>
#include <c10/core/GeneratorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <dlfcn.h>

#include <cstring>
#include <mutex>

namespace gems {

// Finds a function in a library that the process has loaded or can load.
template <class Function>
Function* find_function(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_NOW);
  void* function = handle ? dlsym(handle, name) : nullptr;
  TORCH_CHECK(function, "cannot find ", name, " in ", library);
  return reinterpret_cast<Function*>(function);
}

struct TorchGpu {
  static inline int (*get_stream)(int32_t, void**);
  static inline void* (*allocator)();
  static inline at::PhiloxCudaState (*philox_state)(c10::GeneratorImpl*, uint64_t);

  static void bind(const char* library) {
    get_stream = find_function<int(int32_t, void**)>(library, "aoti_torch_get_current_cuda_stream");
    allocator = find_function<void*()>(library, "_ZN2at4cuda22getCUDADeviceAllocatorEv");
    philox_state = find_function<at::PhiloxCudaState(c10::GeneratorImpl*, uint64_t)>(
        library, "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm");
  }

  static int exchange_device(int device) {
    const c10::Device wanted(c10::kCUDA, static_cast<c10::DeviceIndex>(device));
    return c10::impl::getDeviceGuardImpl(c10::kCUDA)->exchangeDevice(wanted).index();
  }

  static void* current_stream(int device) {
    void* stream = nullptr;
    TORCH_CHECK(get_stream(device, &stream) == 0, "cannot get the current stream");
    return stream;
  }

  static void reserve_random(void* address, uint64_t increment, int64_t* state) {
    auto* generator = static_cast<c10::GeneratorImpl*>(address);
    const std::lock_guard lock(generator->mutex_);
    const at::PhiloxCudaState philox = philox_state(generator, increment);
    std::memcpy(&state[0], &philox.seed_, 8);  // each a value, or while capturing an address
    std::memcpy(&state[1], &philox.offset_, 8);
    state[2] = static_cast<int64_t>(philox.offset_intragraph_);
    state[3] = philox.captured_;
  }
};

}  // namespace gems
