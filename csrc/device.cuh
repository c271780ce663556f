// The little that the kernels ask of a device. They use no shared memory and no barrier, so a host compiler can build
// them too, given a "host_device.h" that supplies the same names.
#pragma once
#include <cuda_runtime_api.h>

#include <cstdint>

#ifdef __CUDA_ARCH__
#define DPFAST_PRAGMA(text) _Pragma(#text)
#else
#define DPFAST_PRAGMA(text)
#endif

#ifdef __CUDACC__
namespace device {

constexpr int kThreads = 256;

// A kernel takes one table, by value: it needs no device memory, no copy, and survives capture in a CUDA graph.
template <class Table>
cudaError_t launch(void (*kernel)(Table), unsigned blocks, cudaStream_t stream, const Table& table) {
  static_assert(sizeof(Table) <= 4096, "older devices and drivers take 4 KiB of parameters");
  kernel<<<blocks, kThreads, 0, stream>>>(table);
  return cudaGetLastError();
}

// Adds every thread's value to `total`. All the threads of a block must call it together.
__device__ __forceinline__ void accumulate(std::uint64_t* total, unsigned long long value) {
  for (int distance = 16; distance; distance /= 2) value += __shfl_down_sync(0xFFFFFFFF, value, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(reinterpret_cast<unsigned long long*>(total), value);
}

}  // namespace device
#else
#include "host_device.h"
#endif
