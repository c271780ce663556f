// Devices, peer access and errors. Device code cannot run here, and a launch says so.
#include <cstdio>

#include "state.h"

using namespace runtime;

constexpr int kMostPeers = 8;  // without NVSwitch

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { *count = devices.size(); return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { *device = current; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= int(devices.size())) return fail(cudaErrorInvalidDevice);
  current = device;
  return cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { *version = CUDART_VERSION; return cudaSuccess; }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  std::snprintf(properties->name, sizeof properties->name, "Virtual GPU %d", device);
  properties->totalGlobalMem = devices[device].capacity;
  properties->major = 8;
  properties->multiProcessorCount = 108;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMultiProcessorCount ? 108 : attribute == cudaDevAttrComputeCapabilityMajor ? 8 : 0;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) { *can = peer_access && device != peer; return cudaSuccess; }
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  LOCKED;
  if (!peer_access || peer == current) return fail(cudaErrorPeerAccessUnsupported);
  if (reaches(current, peer)) return fail(cudaErrorPeerAccessAlreadyEnabled);
  if (peer_error) return fail(peer_error);
  auto is_full = [](int device) {
    int connections = 0;
    for (size_t other = 0; other < devices.size(); ++other) connections += reaches(device, other) || reaches(other, device);
    return connections >= kMostPeers;
  };
  if (!reaches(peer, current) && (is_full(current) || is_full(peer))) return fail(cudaErrorTooManyPeers);
  devices[current].peers.insert(peer);
  return cudaSuccess;
}
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { cudaError_t error = last_error; last_error = cudaSuccess; return error; }
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
    case cudaErrorTooManyPeers: return "peer mapping resources exhausted";
    case cudaErrorMapBufferObjectFailed: return "mapping of buffer object failed";
    case cudaErrorPeerAccessUnsupported: return "peer access is not supported between these two devices";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorIllegalState: return "the operation cannot be performed in the present state";
    case cudaErrorNoKernelImageForDevice: return "virtual GPUs cannot run device code";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureMerge: return "operation would result in a merge of separate capture sequences";
    case cudaErrorStreamCaptureUnmatched: return "capture was not ended in the same stream as it began";
    case cudaErrorStreamCaptureUnjoined: return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit: return "operation would make the legacy stream depend on a capturing blocking stream";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorStreamCaptureWrongThread: return "attempt to terminate a thread-local capture sequence from another thread";
    default: return "call not supported by virtual GPUs";
  }
}

// The few driver calls that torch makes; this library stands in for libcuda.so.1 too.
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { *flags = 0; *active = 1; return 0; }
int cuCtxGetCurrent(void** context) { *context = &devices; return 0; }

// `kernel<<<...>>>` starts with this call, and stops if it fails.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) { return fail(cudaErrorNoKernelImageForDevice); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return fail(cudaErrorNoKernelImageForDevice); }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return fail(cudaErrorNoKernelImageForDevice); }

}  // extern "C"
