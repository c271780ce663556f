// A CUDA runtime whose devices are host memory. Work runs at once, in call order; streams and
// events carry vector clocks, so an access that a real GPU could reorder is reported as a race.
// This is what its files share. One lock guards it all.
#pragma once
#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "../vgpu.h"

#pragma GCC visibility push(hidden)
namespace runtime {

constexpr int kHost = -1;
constexpr int kPoison = 0xFF;       // NaN in every float type, -1 in every signed integer
using Clock = std::map<int, long>;  // stream id -> last tick known to be finished

struct Capture;
// The work that a query or a wait is about.
struct Progress { Clock clock; long queued_at = 0, asked = 0; };
struct Stream : Progress {
  int id, device;
  Capture* capture = nullptr;
  Clock captured;            // while it captures, this orders the graph's nodes, and `clock` stands still
  Stream* branch = nullptr;  // replays what this stream captured as a fork of another
};
struct Event : Progress {
  int device = 0;
  std::chrono::steady_clock::time_point time;
  long serial = 0;                 // each record has a number of its own
  unsigned long long capture = 0;  // the one in which it was last recorded
  std::shared_ptr<Event> edge;     // stands for that record in replays
};
struct Block { size_t size; int device; };
struct Device { size_t capacity, used; Stream* default_stream; std::set<int> peers; };

inline std::recursive_mutex mutex;
#define LOCKED vgpu::Paused stopwatch; std::lock_guard<std::recursive_mutex> guard(mutex)
inline std::vector<Device> devices;
inline std::vector<Stream*> streams;
inline std::map<uintptr_t, Block> blocks;
inline std::map<std::string, long> counters;
inline std::set<std::string> races;
inline Clock host_clock;
inline long polls = 0;
inline bool peer_access = true, peers_corrupt = false, check_races = true, host_ahead = false;
inline cudaError_t peer_error = cudaSuccess;  // of enabling a peer that is reported to be in reach
inline size_t pinnable = SIZE_MAX;
inline bool spills = false;
inline thread_local bool replaying = false;
inline thread_local int current = 0;
inline thread_local cudaError_t last_error = cudaSuccess;

inline cudaError_t fail(cudaError_t error) { return last_error = error; }
inline std::string name(int device) { return device == kHost ? "host" : std::to_string(device); }
inline bool reaches(int device, int peer) { return peer_access && devices[device].peers.count(peer); }
inline bool is_legacy(cudaStream_t handle) { return uintptr_t(handle) <= 2; }
inline Stream* resolve(cudaStream_t handle) {
  return is_legacy(handle) ? devices[current].default_stream : reinterpret_cast<Stream*>(handle);
}
inline void join(Clock& into, const Clock& from) {
  for (auto [id, tick] : from) into[id] = std::max(into[id], tick);
}

inline const Block* block_of(const void* pointer) {
  auto it = blocks.upper_bound(uintptr_t(pointer));
  if (it == blocks.begin()) return nullptr;
  --it;
  return uintptr_t(pointer) < it->first + it->second.size ? &it->second : nullptr;
}
inline int device_of(const void* pointer) {
  const Block* block = block_of(pointer);
  return block ? block->device : kHost;
}
inline bool is_pinned(const void* pointer) { return block_of(pointer) && device_of(pointer) == kHost; }
inline bool overruns(const void* pointer, size_t bytes) {
  return bytes && block_of(pointer) && block_of(pointer) != block_of(static_cast<const char*>(pointer) + bytes - 1);
}

// races.cpp
void start_work(Stream*);
void touch(Stream*, const void* pointer, size_t bytes, bool write, const char* what);
void hold(Stream*, const void* pointer, size_t bytes, bool written, const char* what);
void forget(const void* pointer, size_t bytes);
void host_sees(const Clock&);
void check_pinned();
void count_transfer(int from, int to, size_t bytes);

// streams.cpp
Stream* new_stream(int device);
void record(Event&, const Stream*);
void wait(Stream*, const Event&);

// graphs.cpp
cudaError_t invalidate(Capture&, cudaError_t error = cudaErrorStreamCaptureUnsupported);
cudaError_t refuse_if_unsafe();
cudaError_t refuse_to_wait(Stream*);
cudaError_t refuse_to_wait(Event*);
cudaError_t capture_record(const std::shared_ptr<Event>&, Stream*, bool external);
cudaError_t capture_wait(Stream*, const std::shared_ptr<Event>&, bool external);

// control.cpp
void add_line(const Stream*, const std::string& fields);
template <class... Values>
void note(const Stream* stream, const Values&... values) {
  if (vgpu_is_recording()) add_line(stream, vgpu::fields(values...));
}

// cublas.cpp
void stop_blas_handles();

}  // namespace runtime
#pragma GCC visibility pop
