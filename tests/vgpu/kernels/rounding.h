// How a GPU rounds float32 products. TF32 keeps 10 bits of each operand's mantissa, and a convolution adds its terms in
// the order of a plan, which cuDNN picks for each batch size, and with `cudnn.benchmark` for each thread too.
#pragma once
#include <ATen/ATen.h>
#include <torch/csrc/api/include/torch/version.h>

#include <atomic>
#include <map>

#include "../vgpu.h"

namespace rules {

// The position of each op's first factor, and how many it has.
inline const std::map<std::string, std::pair<int, int>> kFactors = {{"aten::convolution", {0, 2}},
    {"aten::convolution_backward", {0, 3}}, {"aten::mm", {0, 2}}, {"aten::bmm", {0, 2}}, {"aten::addmm", {1, 2}},
    {"aten::baddbmm", {1, 2}}};

inline bool allows_tf32(bool convolution) {
  const at::Context& context = at::globalContext();
#if TORCH_VERSION_MINOR < 9
  return convolution ? context.allowTF32CuDNN() : context.allowTF32CuBLAS();
#elif TORCH_VERSION_MINOR == 9
  return context.float32Precision("cuda", convolution ? "conv" : "matmul") == "tf32";
#else
  const auto op = convolution ? at::Float32Op::CONV : at::Float32Op::MATMUL;
  return context.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
#endif
}

inline at::Tensor to_tf32(const at::Tensor& tensor) {
  const at::Tensor bits = tensor.view(at::kInt).add(0x1000).bitwise_and_(~0x1FFF);
  return at::where(tensor.isnan(), tensor, bits.view(at::kFloat));
}

// It is chosen at the launch, so a graph keeps that of its capture.
struct Rounding {
  int first = 0, factors = 0;  // the arguments that become TF32
  int plan = 1;                // the sums are taken of terms this many times as large, which moves their last bits
  bool is_backward = false;

  template <class Kernel>
  void apply(torch::jit::Stack* stack, size_t arguments, Kernel&& kernel) const {
    if (!factors && plan == 1) return kernel();
    const size_t base = stack->size() - arguments;
    auto argument = [&](int index) -> c10::IValue& { return (*stack)[base + index]; };
    auto is_tensor = [](const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); };
    const at::Tensor leading = argument(0).toTensor();
    for (int i = first; i < first + factors; ++i) argument(i) = to_tf32(argument(i).toTensor());
    if (plan == 1) return kernel();
    argument(0) = argument(0).toTensor() * plan;
    if (!is_backward && is_tensor(argument(2))) argument(2) = argument(2).toTensor() * plan;
    kernel();
    for (size_t i = base; i < stack->size(); ++i)
      if (is_tensor((*stack)[i])) (*stack)[i].toTensor().div_(plan);
    if (is_backward && is_tensor(stack->back())) stack->back() = leading.transpose(0, 1).flatten(1).sum(1);  // the bias's is no product
  }
};

inline Rounding rounding_of(const std::string& op, c10::ArrayRef<c10::IValue> arguments) {
  if (!vgpu_enforces(vgpu::Rule::kTf32) || !kFactors.count(op)) return {};
  const auto [first, factors] = kFactors.at(op);
  for (const c10::IValue& value : arguments.slice(first, factors))
    if (value.toTensor().scalar_type() != at::kFloat || value.toTensor().is_sparse()) return {};
  const bool convolution = op.starts_with("aten::convolution");
  Rounding rounding{first, allows_tf32(convolution) ? factors : 0, 1, op == "aten::convolution_backward"};
  if (convolution) {
    static std::atomic<int> threads = 0;
    thread_local const int thread = threads++;
    rounding.plan = 3 + 2 * ((arguments[0].toTensor().size(0) + (at::globalContext().benchmarkCuDNN() ? thread : 0)) % 509);
  }
  return rounding;
}

}  // namespace rules
