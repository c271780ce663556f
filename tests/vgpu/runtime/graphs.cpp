// Graphs. A capture stores closures, and a replay runs them in that order, each fork on a stream of its own.
#include <utility>

#include "state.h"

using namespace runtime;

namespace {

// An edge only orders two streams, and CUDA does not count it as a node.
struct Step { vgpu::Work work; Stream* branch; bool is_edge; };
using Graph = std::shared_ptr<std::vector<Step>>;

}  // namespace

struct runtime::Capture { unsigned long long id; cudaStreamCaptureMode mode; std::thread::id thread; Stream* origin; Graph* graph; bool valid; };

namespace {

std::map<unsigned long long, Capture> captures;  // those under way, by id
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
std::set<void*> unlaunched;  // blocks of graphs that have not run

// Inside its scope, this thread may allocate and free during a capture.
struct Relaxed {
  cudaStreamCaptureMode before = std::exchange(capture_mode, cudaStreamCaptureModeRelaxed);
  ~Relaxed() { capture_mode = before; }
};

cudaError_t add(Stream* stream, vgpu::Work work, bool is_edge = false) {
  if (!stream->capture || !stream->capture->valid) return fail(cudaErrorStreamCaptureInvalidated);
  const bool is_fork = stream != stream->capture->origin;
  if (is_fork && !stream->branch) stream->branch = new_stream(stream->device);
  stream->captured[stream->id] += !is_edge;
  (*stream->capture->graph)->push_back({std::move(work), is_fork ? stream->branch : nullptr, is_edge});
  return cudaSuccess;
}

// A node that records or waits for an event which lives outside the graph.
template <class F>
cudaError_t add_external(Stream* stream, std::weak_ptr<Event> weak, F use) {
  return add(stream, [=](cudaStream_t on) {
    LOCKED;
    if (const auto event = weak.lock()) use(*event, resolve(on));
    else races.insert("a replay uses an event that has been destroyed");
  });
}

size_t count_nodes(const Graph& graph) { return std::ranges::count(*graph, false, &Step::is_edge); }

}  // namespace

namespace runtime {

cudaError_t invalidate(Capture& capture, cudaError_t error) {
  capture.valid = false;
  return fail(error);
}

// Allocating, waiting and querying are "potentially unsafe": see cudaThreadExchangeStreamCaptureMode.
cudaError_t refuse_if_unsafe() {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto& [id, capture] : captures) {
    const bool own = capture.thread == std::this_thread::get_id() && capture.mode != cudaStreamCaptureModeRelaxed;
    if (own || (capture.mode == cudaStreamCaptureModeGlobal && capture_mode == cudaStreamCaptureModeGlobal))
      return invalidate(capture);
  }
  return cudaSuccess;
}

cudaError_t refuse_to_wait(Stream* stream) { return stream->capture ? invalidate(*stream->capture) : refuse_if_unsafe(); }

cudaError_t refuse_to_wait(Event* event) {
  if (!event->capture) return refuse_if_unsafe();
  auto it = captures.find(event->capture);
  return it == captures.end() ? fail(cudaErrorInvalidValue) : invalidate(it->second, cudaErrorCapturedEvent);
}

cudaError_t capture_record(const std::shared_ptr<Event>& event, Stream* stream, bool external) {
  if (external) return add_external(stream, event, record);
  auto edge = std::make_shared<Event>();
  if (cudaError_t error = add(stream, [=](cudaStream_t on) { LOCKED; record(*edge, resolve(on)); }, true)) return error;
  *event = {{stream->captured}, stream->device, {}, 0, stream->capture->id, edge};
  return cudaSuccess;
}

cudaError_t capture_wait(Stream* stream, const std::shared_ptr<Event>& event, bool external) {
  if (external) return add_external(stream, event, [](Event& event, Stream* on) { wait(on, event); });
  if (!event->capture) return invalidate(*stream->capture, cudaErrorStreamCaptureIsolation);
  auto it = captures.find(event->capture);
  if (it == captures.end()) return fail(cudaErrorInvalidValue);
  Capture& capture = it->second;
  if (!capture.valid) return fail(cudaErrorStreamCaptureInvalidated);
  if (stream == devices[stream->device].default_stream) return invalidate(capture, cudaErrorStreamCaptureImplicit);
  if (stream->capture && stream->capture != &capture) return invalidate(*stream->capture, cudaErrorStreamCaptureMerge);
  stream->capture = &capture;  // a stream that waits for captured work joins the capture
  join(stream->captured, event->clock);
  return add(stream, [edge = event->edge](cudaStream_t on) { LOCKED; wait(resolve(on), *edge); }, true);
}

}  // namespace runtime

extern "C" {

bool vgpu_is_capturing(cudaStream_t handle) { LOCKED; return resolve(handle)->capture; }
cudaError_t vgpu_capture(cudaStream_t handle, vgpu::Work work) { LOCKED; return add(resolve(handle), std::move(work)); }

// Stream-ordered memory. What a capture allocates belongs to its graph, and exists only once that has been launched.
cudaError_t cudaMallocAsync(void** pointer, size_t bytes, cudaStream_t handle) {
  const Relaxed relaxed;
  if (cudaError_t error = cudaMalloc(pointer, bytes)) return error;
  LOCKED;
  if (!resolve(handle)->capture) return cudaSuccess;
  unlaunched.insert(*pointer);
  return add(resolve(handle), [block = *pointer](cudaStream_t) { LOCKED; unlaunched.erase(block); });
}
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t handle) {
  {
    LOCKED;
    if (resolve(handle)->capture) return add(resolve(handle), [](cudaStream_t) {});  // the graph keeps the address
    if (unlaunched.count(pointer)) return fail(cudaErrorInvalidValue);
  }
  const Relaxed relaxed;
  return cudaFree(pointer);
}
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) { *pool = nullptr; return cudaSuccess; }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr, void* value) { *static_cast<uint64_t*>(value) = 0; return cudaSuccess; }
cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) { return cudaSuccess; }
cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) { *static_cast<uint64_t*>(value) = 0; return cudaSuccess; }
cudaError_t cudaMemPoolSetAccess(cudaMemPool_t, const cudaMemAccessDesc*, size_t) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { std::swap(*mode, capture_mode); return cudaSuccess; }
cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  LOCKED;
  static unsigned long long last_id = 0;
  if (is_legacy(handle)) return fail(cudaErrorStreamCaptureUnsupported);
  Stream* stream = resolve(handle);
  if (stream->capture) return fail(cudaErrorIllegalState);
  const auto id = ++last_id;
  captures[id] = {id, mode, std::this_thread::get_id(), stream, new Graph(new std::vector<Step>), true};
  stream->capture = &captures[id];
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  std::unique_ptr<Graph> result;  // outlives the lock, because closures hold tensors
  LOCKED;
  *graph = nullptr;
  Stream* origin = resolve(handle);
  Capture* capture = origin->capture;
  if (!capture) return fail(cudaErrorIllegalState);
  if (capture->origin != origin) return invalidate(*capture, cudaErrorStreamCaptureUnmatched);
  if (capture->mode != cudaStreamCaptureModeRelaxed && capture->thread != std::this_thread::get_id())
    return invalidate(*capture, cudaErrorStreamCaptureWrongThread);
  cudaError_t error = capture->valid ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
  Clock joined = origin->captured;
  for (Stream* stream : streams) {
    if (stream->capture != capture) continue;
    if (!error && stream->captured[stream->id] > joined[stream->id]) error = cudaErrorStreamCaptureUnjoined;
    stream->capture = nullptr;
    stream->captured.clear();
  }
  result.reset(capture->graph);
  captures.erase(static_cast<unsigned long long>(capture->id));
  if (error) return fail(error);
  *graph = reinterpret_cast<cudaGraph_t>(result.release());
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status, unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t* dependencies) {
  LOCKED;
  const Capture* capture = resolve(handle)->capture;
  *status = !capture ? cudaStreamCaptureStatusNone : capture->valid ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusInvalidated;
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = reinterpret_cast<cudaGraph_t>(capture->graph);
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) { return cudaStreamGetCaptureInfo(handle, status); }
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = count_nodes(*reinterpret_cast<Graph*>(graph));
  return nodes ? fail(cudaErrorNotSupported) : cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { delete reinterpret_cast<Graph*>(graph); return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  if (vgpu_enforces(vgpu::Rule::kDeadGraphs)) {
    LOCKED;
    if (cudaError_t error = refuse_if_unsafe()) return error;
  }
  delete reinterpret_cast<Graph*>(executable);
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  const Graph graph = *reinterpret_cast<Graph*>(executable);
  Stream* launching;
  {
    LOCKED;
    launching = resolve(handle);
    if (launching->capture) return invalidate(*launching->capture);
    vgpu_launch(handle);
    ++counters["replays " + name(launching->device)];
    note(launching, "replay", count_nodes(graph));
  }
  struct Replaying {
    Replaying() { replaying = true; }
    ~Replaying() { replaying = false, current = device; }
    int device = current;
  } scope;
  for (const Step& step : *graph) {
    Stream* stream = step.branch ? step.branch : launching;
    current = stream->device;
    step.work(reinterpret_cast<cudaStream_t>(stream));
  }
  LOCKED;
  note(launching, "replayed");
  return cudaSuccess;
}

}  // extern "C"
