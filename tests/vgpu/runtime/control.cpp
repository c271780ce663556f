// What the Python package sets and reads: settings, counters and the recording.
#include <atomic>
#include <climits>

#include "state.h"

using namespace runtime;

namespace {

std::atomic<unsigned> rules = 0;
std::atomic<size_t> dry_bytes = 0;  // work this large is skipped; 0 turns dry mode off
std::atomic<bool> recording = false;
std::string lines;
thread_local bool muted = false;
thread_local int pauses = 0;
thread_local long spent = 0, resumed_at = 0;  // nanoseconds of this thread's CPU time
long clock_cost = 0;                          // of one reading, which each stretch includes

long cpu_time() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec * 1'000'000'000L + now.tv_nsec;
}

}  // namespace

void runtime::add_line(const Stream* stream, const std::string& fields) {
  static int threads = 0;
  thread_local const int thread = threads++;
  lines += std::to_string(thread) + vgpu::fields(stream->device, stream->id, std::exchange(spent, 0)) + fields + "\n";
}

extern "C" {

void vgpu_configure(int count, const size_t* capacities, int peers, int races_on, int ahead, unsigned enforced,
                    size_t pinned_limit, int spilling) {
  LOCKED;
  for (int i = devices.size(); i < count; ++i) devices.push_back({0, 0, new_stream(i)});
  for (int i = 0; i < count; ++i) devices[i].capacity = capacities[i];
  peer_access = peers != 0;
  peers_corrupt = peers == 2;
  peer_error = peers == 3 ? cudaErrorMapBufferObjectFailed : peers == 4 ? cudaErrorPeerAccessUnsupported : cudaSuccess;
  pinnable = pinned_limit;
  spills = spilling;
  check_races = races_on;
  host_ahead = ahead;
  if (rules.exchange(enforced) != enforced) stop_blas_handles();
}

bool vgpu_enforces(vgpu::Rule rule) { return rules >> unsigned(rule) & 1; }

size_t vgpu_pinned_bytes() {
  LOCKED;
  size_t total = 0;
  for (auto& [address, block] : blocks) total += block.device == kHost ? block.size : 0;
  return total;
}

void vgpu_note(cudaStream_t handle, const char* fields) { LOCKED; if (vgpu_is_recording()) add_line(resolve(handle), fields); }
bool vgpu_is_recording() { return recording && !muted; }
void vgpu_mute(bool on) { muted = on; }
void vgpu_pause(bool on) {
  if (on ? pauses++ : --pauses) return;
  if (!recording) resumed_at = spent = 0;
  else if (!on) resumed_at = cpu_time();
  else if (resumed_at) spent += std::max(0L, cpu_time() - resumed_at - clock_cost);
}
bool vgpu_is_dry(size_t bytes) { return dry_bytes && bytes >= dry_bytes; }
void vgpu_set_dry(size_t bytes) { dry_bytes = bytes; }

// Starts or stops recording, and returns what was recorded since the last call.
const char* vgpu_record(bool on) {
  LOCKED;
  static std::string text;
  recording = on;
  clock_cost = LONG_MAX;
  for (int i = 0; i < 100; ++i) {
    const long start = cpu_time();
    clock_cost = std::min(clock_cost, cpu_time() - start);
  }
  text = std::exchange(lines, {});
  return text.c_str();
}

// Returns and clears the counters and races, one "key<TAB>value" a line.
const char* vgpu_drain() {
  LOCKED;
  static std::string text;
  text.clear();
  check_pinned();
  for (auto& [key, value] : counters) text += key + "\t" + std::to_string(value) + "\n";
  for (auto& race : races) text += "race\t" + race + "\n";
  counters.clear();
  races.clear();
  return text.c_str();
}

}  // extern "C"
