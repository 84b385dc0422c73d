// Finds the kernel that declined calls go to.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "run.h"

namespace gems {

// Reaches into the dispatcher, because the public getComputedKernelForDispatchKey leaks a token on every call, and
// its result stops working if the kernel's owner unregisters it. A plain copy shares the kernel's functor.
inline const c10::KernelFunction* current_kernel(const c10::OperatorHandle& handle, const c10::KernelFunction* before) {
  if (!handle.hasComputedKernelForDispatchKey(dispatch_key)) return nullptr;
  const c10::KernelFunction& now = handle.operatorDef_->op.lookup(c10::DispatchKeySet(dispatch_key));
  const bool is_same = before && before->_equalsBoxedAndUnboxed(now) && before->boxed_kernel_func_.getFunctor() == now.boxed_kernel_func_.getFunctor();
  return is_same ? before : new c10::KernelFunction(now);
}

// The kernel that would run without the newest one at our dispatch key, as the dispatcher chooses it.
inline const c10::KernelFunction* covered_kernel(const c10::OperatorHandle& handle) {
  using Key = c10::DispatchKey;
  const auto& registered = handle.operatorDef_->op.kernels_;
  for (const auto key : {dispatch_key, Key::CompositeExplicitAutogradNonFunctional, Key::CompositeExplicitAutograd, Key::CompositeImplicitAutograd}) {
    const size_t covering = key == dispatch_key;
    if (const auto found = registered.find(key); found != registered.end() && found->second.size() > covering) {
      return new c10::KernelFunction(std::next(found->second.begin(), covering)->kernel);
    }
  }
  return nullptr;
}

}  // namespace gems
