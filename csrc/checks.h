// Checks that throw. The binding turns them into ValueError and RuntimeError.
#pragma once
#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace dpfast {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error as its own
  throw std::runtime_error("CUDA error " + std::to_string(status) + ": " + cudaGetErrorString(status));
}

}  // namespace dpfast
