// What a vendor supplies to the native replay. Its source defines `gems_driver()`.
#pragma once

#include <cstdint>

extern "C" {

// Functions that can fail return a message, or null. `words` come from the vendor's Python driver.
struct GemsDriver {
  // Makes a device current, and returns the one that was.
  int (*exchange_device)(int device);
  void* (*current_stream)(int device);
  // The c10::Allocator of the device's tensors. May be null for the one registered for the device type.
  void* (*allocator)();
  const char* (*launch)(const int64_t* words, const int64_t* grid, void* stream, void** parameters);
  // Writes a tensor descriptor's 128 bytes.
  const char* (*encode_descriptor)(const int64_t* words, void* address, void* descriptor);
  // Advances a c10::GeneratorImpl, and writes the four words of a RandomState.
  void (*reserve_random)(void* generator, uint64_t increment, int64_t* state);
};

const GemsDriver* gems_driver();
}
