// The recording's side of kernels.cpp: it describes ATen ops to the recording, and skips large ones in dry mode.
#pragma once
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/cuda/CUDAGuard.h>

#include <cstring>
#include <map>
#include <sstream>
#include <utility>

#include "../vgpu.h"

namespace recorder {

using Values = c10::ArrayRef<c10::IValue>;

template <class F>
void each_tensor(const c10::IValue& value, F&& f) {
  if (value.isTensor() && value.toTensor().defined()) f(value.toTensor());
  if (value.isList()) for (const c10::IValue& item : value.toListRef()) each_tensor(item, f);
}

inline bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// An expanded axis counts once.
inline size_t distinct_bytes(const at::Tensor& tensor) {
  if (tensor.is_sparse()) return tensor._values().nbytes();
  size_t bytes = tensor.element_size();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) bytes *= tensor.stride(dim) ? tensor.size(dim) : 1;
  return bytes;
}

// The tensors and flags among `values`, as members of a JSON list. A tensor is [element size, shape, address].
inline void describe(std::ostream& out, Values values) {
  for (const c10::IValue& value : values) {
    if (value.isBool()) out << (value.toBool() ? "true," : "false,");
    if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_sparse()) continue;
    const at::Tensor& tensor = value.toTensor();
    out << "[" << tensor.element_size() << "," << tensor.sizes() << "," << uintptr_t(tensor.const_data_ptr()) << "],";
  }
}

inline std::string kernel_line(const std::string& name, size_t read, size_t written, int tensors, Values arguments, Values results) {
  std::ostringstream details;
  describe(details << "[", arguments);
  describe(details << "null,", results);
  details.seekp(-1, std::ios::end) << "]";
  return vgpu::fields("kernel", name, read, written, tensors, details.str());
}

inline std::string op_line(const c10::FunctionSchema& schema, Values arguments, Values results) {
  size_t read = 0, written = 0;
  int tensors = 0;
  for (size_t i = 0; i < arguments.size(); ++i)
    each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      ++tensors;
      if (!schema.arguments()[i].is_out()) read += distinct_bytes(tensor);
      if (is_written(schema.arguments()[i])) written += distinct_bytes(tensor);
    });
  for (size_t i = 0; i < results.size(); ++i)
    if (!is_written(schema.returns()[i]))
      each_tensor(results[i], [&](const at::Tensor& tensor) { ++tensors, written += distinct_bytes(tensor); });
  return kernel_line(schema.name(), read, written, tensors, arguments, results);
}

inline void note_copy(cudaStream_t stream, const at::Tensor& to, const at::Tensor& from) {
  if (vgpu_is_recording()) vgpu_note(stream, kernel_line("aten::copy_", distinct_bytes(from), to.nbytes(), 2, {from}, {to}).c_str());
}

// `value` with each tensor replaced by an empty one of the same form on `device`.
inline c10::IValue empty_on(const c10::IValue& value, at::Device device) {
  if (value.isDevice()) return device;
  if (value.isGenerator()) return {};
  if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, empty_on(list.get(i), device));
    return list;
  }
  if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu()) return value;
  const at::Tensor& like = value.toTensor();
  return at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
}

// An op's results as meta tensors. Many meta kernels are slow Python, so their answers are kept.
inline torch::jit::Stack meta_results(const c10::OperatorHandle& op, Values arguments) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::string, torch::jit::Stack>;
  std::ostringstream key;
  key << op.operator_name();
  for (const c10::IValue& value : arguments) {
    key << ";";
    if (!value.isTensor() && !value.isTensorList() && !value.isOptionalTensorList() && !value.isGenerator()) key << value;
    each_tensor(value, [&](const at::Tensor& tensor) { key << tensor.dtype() << tensor.sizes() << tensor.strides(); });
  }
  if (std::lock_guard lock(mutex); known.count(key.str())) return known[key.str()];
  torch::jit::Stack stack;
  for (const c10::IValue& value : arguments) stack.push_back(empty_on(value, at::kMeta));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);  // may take the GIL, so not under the lock
  std::lock_guard lock(mutex);
  return known[key.str()] = stack;
}

// In dry mode, gives an op with a large operand its results without computing them. False if it must really run.
inline bool run_dry(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!vgpu_is_dry(SIZE_MAX)) return false;
  const auto& schema = op.schema();
  const torch::jit::Stack arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  torch::jit::Stack written;
  std::optional<at::Device> device;
  bool skips = !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU), must_run = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (is_written(schema.arguments()[i])) written.push_back(arguments[i]);
    each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (tensor.is_cuda()) device = tensor.device();
      must_run |= tensor.is_sparse() || (schema.arguments()[i].is_out() && !tensor.numel());  // its size is not known
      skips |= !tensor.is_sparse() && vgpu_is_dry(tensor.nbytes());
    });
  }
  if (must_run || !device) return false;
  if (!skips && schema.name() == "aten::mm" && written.empty())  // thin factors, such as LoRA's, have a large product
    skips = vgpu_is_dry(meta_results(op, arguments)[0].toTensor().nbytes());
  if (!skips) return false;

  c10::cuda::CUDAGuard on_device(*device);
  torch::jit::Stack results;
  std::vector<std::pair<void*, size_t>> small;  // real ops will read these results
  if (std::ranges::all_of(schema.returns(), is_written)) results.assign(written.begin(), written.begin() + schema.returns().size());
  else for (const c10::IValue& result : meta_results(op, arguments))
    each_tensor(results.emplace_back(empty_on(result, *device)), [&](const at::Tensor& tensor) {
      const size_t bytes = tensor.storage().nbytes();
      if (tensor.is_cuda() && bytes && !vgpu_is_dry(bytes)) small.emplace_back(tensor.mutable_data_ptr(), bytes);
    });
  if (schema.name().starts_with("aten::_foreach_"))
    for (const c10::IValue& value : written)
      each_tensor(value, [](const at::Tensor& tensor) { if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version(); });
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device->index());
  const bool capturing = vgpu_is_capturing(stream);
  auto work = [small, line = capturing || vgpu_is_recording() ? op_line(schema, arguments, results) : ""](cudaStream_t on) {
    vgpu_launch(on);
    for (auto [pointer, bytes] : small)
      if (vgpu_access(on, pointer, bytes, true, "a dry op")) std::memset(pointer, 0, bytes);
    if (!line.empty()) vgpu_note(on, line.c_str());
  };
  if (capturing) C10_CUDA_CHECK(vgpu_capture(stream, work));
  else work(stream);
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), results.begin(), results.end());
  return true;
}

// The host's work: autograd nodes, and ATen calls that no other ATen call made. Views and CPU ops are among them.
inline thread_local int depth = 0;

inline bool is_aten(const at::RecordFunction& call) { return std::string_view(call.name()).starts_with("aten::"); }

// A `__torch_dispatch__` is the host's Python again: its time counts, and so do its calls. Torch 2.8 does not name it.
struct InPython : at::ObserverContext {
  const int outer = std::exchange(depth, 0);
};

inline std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& call) {
  if (const std::string_view name = call.name(); name == "PythonDispatchMode" || name == "PythonSubclass") {
    for (int i = 0; i < depth; ++i) vgpu_pause(false);
    return std::make_unique<InPython>();
  }
  vgpu::Paused stopwatch;
  if (is_aten(call)) vgpu_pause(true);
  if (!depth || std::string_view(call.name()).starts_with("dpfast_tape::")) {  // a tape is written inside the calls
    size_t host_bytes = 0;  // of a copy from host memory to host memory
    if (std::string_view(call.name()).ends_with("copy_") && call.inputs().size() > 1) {
      bool on_host = true;
      each_tensor(call.inputs()[0], [&](const at::Tensor& to) { on_host &= to.is_cpu(), host_bytes += to.numel() * to.element_size(); });
      each_tensor(call.inputs()[1], [&](const at::Tensor& from) { on_host &= from.is_cpu(); });
      host_bytes *= on_host;
    }
    const bool is_node = call.scope() == at::RecordScope::BACKWARD_FUNCTION;
    vgpu_note(nullptr, vgpu::fields(is_node ? "node" : "call", call.name(), host_bytes).c_str());
  }
  depth += is_aten(call);
  return nullptr;
}

inline void leave(const at::RecordFunction& call, at::ObserverContext* in_python) {
  if (is_aten(call)) --depth, vgpu_pause(false);
  if (in_python)
    for (; depth < static_cast<InPython*>(in_python)->outer; ++depth) vgpu_pause(true);
}

}  // namespace recorder

extern "C" void vgpu_watch_calls(bool on) {
  static at::CallbackHandle handle;
  if (!on) return at::removeCallback(handle);
  handle = at::addGlobalCallback(at::RecordFunctionCallback(recorder::enter, recorder::leave).needsInputs(true)
                                     .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
}
