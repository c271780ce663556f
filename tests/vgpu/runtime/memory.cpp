// Device and pinned memory, and copies.
#include <sys/mman.h>

#include <cstdlib>

#include "state.h"

using namespace runtime;

extern "C" size_t vgpu_pinned_bytes();

namespace {

constexpr size_t kPoisoned = 1 << 25;  // larger allocations stay untouched, so that they cost no memory

// For AddressSanitizer each allocation has its exact size, so that one byte too far is caught.
void* map_memory(size_t size) {
#ifdef VGPU_EXACT_MEMORY
  void* pointer;
  return posix_memalign(&pointer, 256, size) ? MAP_FAILED : pointer;
#else
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
#endif
}

void unmap_memory(void* pointer, [[maybe_unused]] size_t size) {
#ifdef VGPU_EXACT_MEMORY
  std::free(pointer);
#else
  munmap(pointer, size);
#endif
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  LOCKED;
  if (cudaError_t error = refuse_if_unsafe()) return error;
  if (device == kHost ? pinnable != SIZE_MAX && vgpu_pinned_bytes() + size > pinnable
                      : !spills && devices[device].used + size > devices[device].capacity)
    return fail(cudaErrorMemoryAllocation);
  size = std::max<size_t>(size, 1);
  *pointer = map_memory(size);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  if (device != kHost) devices[device].used += size;
  if (check_races && size <= kPoisoned) std::memset(*pointer, kPoison, size);
  blocks[uintptr_t(*pointer)] = {size, device};
  return cudaSuccess;
}

cudaError_t release(void* pointer, bool unmap = true) {
  LOCKED;
  if (cudaError_t error = refuse_if_unsafe()) return error;
  auto it = blocks.find(uintptr_t(pointer));
  if (it == blocks.end()) return pointer ? fail(cudaErrorInvalidValue) : cudaSuccess;
  auto [size, device] = it->second;
  if (device != kHost) devices[device].used -= size;
  forget(pointer, size);
  if (unmap) unmap_memory(pointer, size);
  blocks.erase(it);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, current); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, kHost); }
cudaError_t cudaFree(void* pointer) { return release(pointer); }
cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  LOCKED;
  if (cudaError_t error = refuse_if_unsafe()) return error;
  if (block_of(pointer)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  blocks[uintptr_t(pointer)] = {size, kHost};
  return cudaSuccess;
}
cudaError_t cudaHostUnregister(void* pointer) { return release(pointer, false); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  *total = devices[current].capacity;
  *free = *total - std::min(*total, devices[current].used);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  LOCKED;
  const Block* block = block_of(pointer);
  *attributes = {};
  attributes->type = !block ? cudaMemoryTypeUnregistered : block->device == kHost ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  attributes->device = block ? std::max(block->device, 0) : -2;
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t handle) {
  LOCKED;
  Stream* stream = resolve(handle);
  if (overruns(to, bytes) || overruns(from, bytes)) return fail(cudaErrorInvalidValue);
  const bool pageable = !block_of(to) || !block_of(from);
  if (stream->capture && pageable) return invalidate(*stream->capture);
  if (stream->capture) return vgpu_capture(handle, [=](cudaStream_t on) { cudaMemcpyAsync(to, from, bytes, kind, on); });
  if (replaying && pageable) {
    races.insert("a replayed copy uses memory that has been freed");
    return fail(cudaErrorIllegalAddress);
  }
  start_work(stream);
  count_transfer(device_of(from), device_of(to), bytes);
  touch(stream, from, bytes, false, "a copy");
  touch(stream, to, bytes, true, "a copy");
  const bool between_devices = device_of(from) != device_of(to) && device_of(from) != kHost && device_of(to) != kHost;
  if (between_devices && !reaches(device_of(from), device_of(to)) && !reaches(device_of(to), device_of(from)))
    ++counters["staged_copies"];
  if (!(peers_corrupt && between_devices) && !vgpu_is_dry(bytes)) std::memmove(to, from, bytes);
  note(stream, "copy", device_of(from), device_of(to), bytes, pageable, uintptr_t(to));
  hold(stream, from, bytes, false, "a copy");
  hold(stream, to, bytes, true, "a copy");
  if (!block_of(to) || (device_of(from) == kHost && is_pinned(to))) host_sees(stream->clock);  // these copies block
  if (pageable) ++counters["pageable_copies"];
  return cudaSuccess;
}
cudaError_t cudaMemcpyPeerAsync(void* to, int target, const void* from, int source, size_t bytes, cudaStream_t handle) {
  LOCKED;
  if (bytes && (device_of(to) != target || device_of(from) != source)) return fail(cudaErrorInvalidValue);
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t handle) {
  LOCKED;
  if (vgpu_is_capturing(handle)) return vgpu_capture(handle, [=](cudaStream_t on) { cudaMemsetAsync(to, value, bytes, on); });
  vgpu_launch(handle);
  if (vgpu_access(handle, to, bytes, true, "a memset") && !vgpu_is_dry(bytes)) std::memset(to, value, bytes);
  note(resolve(handle), "kernel", "memset", 0, bytes, 1, "[]");
  return cudaSuccess;
}

}  // extern "C"
