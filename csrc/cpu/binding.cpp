// The Python module. It reads tensors through their Python attributes and never links against
// torch, so one build serves every torch version.
#include "plans.h"

namespace ff {

// The build defines FF_HAS_<instruction set> for each one that it compiles.
namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace avx512_bf16 {
extern const Kernels kKernels;
const Kernels* amx_kernels();
}  // namespace avx512_bf16
namespace avx512_emulated {
extern const Kernels kKernels;
const Kernels* amx_kernels();
}  // namespace avx512_emulated

namespace {

// The builds that this CPU can run, best first.
py::dict runnable_kernels() {
  py::dict found;
  const auto add = [&](const char* name, const Kernels& kernels, bool runs) {
    if (runs) found[name] = py::cast(&kernels, py::return_value_policy::reference);
  };
#if defined(__x86_64__)
  [[maybe_unused]] const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  [[maybe_unused]] const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
#if defined(FF_HAS_avx512_bf16)
  add("avx512_bf16", avx512_bf16::kKernels, has_avx512 && __builtin_cpu_supports("avx512bf16"));
#endif
#if defined(FF_HAS_avx512)
  add("avx512", avx512::kKernels, has_avx512);
#endif
#if defined(FF_HAS_avx2)
  add("avx2", avx2::kKernels, has_avx2);
#endif
#if defined(FF_HAS_portable)
  add("portable", portable::kKernels, true);
#endif
#if defined(FF_HAS_avx512_emulated)
  add("avx512_emulated", avx512_emulated::kKernels, true);
#endif
  // Last, so that it is never the default: it has not been timed.
#if defined(FF_HAS_amx)
  const Kernels* amx = found.contains("avx512_bf16") ? avx512_bf16::amx_kernels() : nullptr;
  if (amx) add("amx", *amx, true);
#endif
#if defined(FF_HAS_amx_emulated)
  add("amx_emulated", *avx512_emulated::amx_kernels(), true);
#endif
  return found;
}

bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void column_sums(const Kernels& k, Object matrix, Object sums) {
  const Rows rows(matrix, count_elements(sums));
  submit([&k](int threads, In matrix, In sums) { k.column_sums(matrix, sums, threads); },
         rows(matrix), rows.per_column(sums));
}

void matmul(const Kernels& k, Object a, Object b, Object out, Object bias, bool accumulate) {
  const auto kernel = [&k, accumulate](int threads, In a, In b, In out, In bias) {
    k.matmul({a, b, bias, accumulate}, result(out), threads);
  };
  submit(kernel, to_tensor(a), to_tensor(b), to_tensor(out), to_tensor(bias));
}

void adam(const Kernels& k, Object places, Object options, Index chunks, Object scale,
          Object overflowed, float max_norm, Object copy_dtype, Object sums, Object outcome) {
  const DType type = to_dtype(copy_dtype);
  const auto kernel = [=, &k](int threads, In places, In options, In scale, In overflowed, In sums,
                              In outcome) {
    k.adam({places, options, scale, overflowed, chunks, max_norm, type}, sums, outcome, threads);
  };
  submit(kernel, to_tensor(places), to_tensor(options), to_tensor(scale), to_tensor(overflowed),
         to_tensor(sums), to_tensor(outcome));
}

double spin_multiply_adds(const Kernels& k, Object dtype, Index rounds) {
  const DType type = to_dtype(dtype);
  return run_now([&](int threads) { return k.spin_multiply_adds(type, rounds, threads); },
                 std::array<Tensor, 0>{});
}

template <class Plan, class... Settings>
py::class_<Plan> bind_plan(py::module_& module, const char* name) {
  return py::class_<Plan>(module, name, py::module_local())
      .def(py::init<const Kernels&, Settings...>())
      .def("forward", &Plan::forward);
}

}  // namespace
}  // namespace ff

PYBIND11_MODULE(_cpu, module) {
  using namespace ff;
  using namespace py::literals;
  torch = new Torch;
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("column_sums", column_sums)
      .def("matmul", matmul)
      .def("adam", adam)
      .def("spin_multiply_adds", spin_multiply_adds);
  bind_plan<AttentionPlan, Index, Index, bool, float, float, Rate>(module, "AttentionPlan")
      .def("backward", &AttentionPlan::backward, "inputs"_a, "out"_a, "remainder"_a, "stats"_a,
           "grad_out"_a, "grad_query"_a, "grad_key"_a, "grad_value"_a, "grad_bias"_a,
           "grad_relative_bias"_a = py::none());
  bind_plan<LayerNormPlan, Index, Rate, bool, float, float>(module, "LayerNormPlan")
      .def("backward", &LayerNormPlan::backward);
  bind_plan<ActivationPlan, Index, std::string, Rate>(module, "ActivationPlan")
      .def("backward", &ActivationPlan::backward);
  bind_plan<GatePlan, Index, std::string, Rate>(module, "GatePlan")
      .def("backward", &GatePlan::backward);
  bind_plan<RotaryPlan, bool>(module, "RotaryPlan");
  bind_plan<CrossEntropyPlan, Index, Index, float>(module, "CrossEntropyPlan");
  py::class_<Launch>(module, "Launch", py::module_local())
      .def("run", [](const Launch& launch, const py::list& addresses) { launch.run(addresses); });
  module.def("set_recorder", [](py::object function) { recorder = function.release(); });
  module.def("runnable_kernels", runnable_kernels);
  module.def("is_amd", is_amd);
  module.def("advise_huge_pages", [](Object tensor) { result(to_tensor(tensor)); });
}
