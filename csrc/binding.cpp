// dpfast._C. It includes no torch header, so it builds in seconds without torch and outlives a torch upgrade.
// Addresses, sizes and streams arrive as integers; dpfast/kernels/cuda_forms.py answers for what they point to.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "kernels.h"

namespace py = pybind11;
using namespace dpfast;

namespace {

// Takes a launch as two trailing integers, the stream and the block budget, which is cheaper than a bound class.
template <class... Arguments, class Function>
auto launching(Function function) {
  return [function](const Arguments&... arguments, Address stream, int max_blocks) {
    py::gil_scoped_release unlocked;
    function(arguments..., Launch{stream, max_blocks});
  };
}

void sum_codes(Address out, int out_type, const Addresses& sources, const Sizes& codes, std::int64_t count,
               Launch launch) {
  std::vector<Scalar> types;
  for (auto code : codes) types.push_back(static_cast<Scalar>(code));
  sum(out, static_cast<Scalar>(out_type), sources, types, count, launch);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  using Shapes = std::vector<Sizes>;
  module.def("copy", launching<Addresses, Addresses, Sizes, Shapes, Shapes, Shapes>(&dpfast::copy));
  module.def("pack", launching<Address, std::int64_t, Addresses, Sizes, Sizes, bool>(&pack));
  module.def("sum", launching<Address, int, Addresses, Sizes, std::int64_t>(&sum_codes));
  module.def("fingerprint", launching<Address, Addresses, Sizes>(&fingerprint));
  module.attr("MAX_SOURCES") = kMaxSources;
}
