// The Python module. It reads tensors through their Python attributes and never links against
// torch, so one build serves every torch version.
#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "python_tensors.h"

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
}
namespace avx512_emulated {
extern const Kernels kKernels;
}

namespace {

// Packed [tokens, H, D] becomes [1, H, tokens, D].
Tensor by_heads(Tensor t) {
  if (t.rank != 3) return t;
  return {t.data,
          t.dtype,
          4,
          {1, t.size[1], t.size[0], t.size[2]},
          {0, t.stride[1], t.stride[0], t.stride[2]}};
}

template <class T>
T field(py::handle problem, py::handle name) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return to_tensor(py::getattr(problem, name));
  } else {
    return py::getattr(problem, name).cast<T>();
  }
}

using Rate = std::pair<int, float>;  // `drop_threshold` and `keep_scale` of problems.py

Dropout to_dropout(py::handle problem, Rate rate) {
  const Tensor seed = field<Tensor>(problem, FF_NAME(seed));
  if (!seed) return {0, 0, rate.second};
  return {*seed.as<std::uint64_t>(), rate.first, rate.second};
}

AttentionProblem to_attention(py::handle p, Rate rate) {
  return {by_heads(field<Tensor>(p, FF_NAME(query))),
          by_heads(field<Tensor>(p, FF_NAME(key))),
          by_heads(field<Tensor>(p, FF_NAME(value))),
          field<Tensor>(p, FF_NAME(mask)),
          field<Tensor>(p, FF_NAME(bias)),
          field<Tensor>(p, FF_NAME(alibi_slopes)),
          field<Tensor>(p, FF_NAME(cu_seqlens_q)),
          field<Tensor>(p, FF_NAME(cu_seqlens_k)),
          field<Index>(p, FF_NAME(window_left)),
          field<Index>(p, FF_NAME(window_right)),
          field<bool>(p, FF_NAME(top_left)),
          field<float>(p, FF_NAME(scale)),
          field<float>(p, FF_NAME(softcap)),
          to_dropout(p, rate)};
}

LayerNormProblem to_layer_norm(py::handle p, Rate rate) {
  return {field<Tensor>(p, FF_NAME(x)),
          field<Tensor>(p, FF_NAME(residual)),
          field<Tensor>(p, FF_NAME(weight)),
          field<Tensor>(p, FF_NAME(bias)),
          to_dropout(p, rate),
          field<float>(p, FF_NAME(eps)),
          field<bool>(p, FF_NAME(summed))};
}

ActivationProblem to_activation(py::handle p, Rate rate) {
  const char* const kNames[] = {"relu", "gelu", "gelu_tanh", "silu"};
  const auto name = field<std::string>(p, FF_NAME(activation));
  for (int i = 0; i < 4; ++i) {
    if (name != kNames[i]) continue;
    return {field<Tensor>(p, FF_NAME(projected)), field<Tensor>(p, FF_NAME(bias)),
            static_cast<Activation>(i), to_dropout(p, rate)};
  }
  throw py::value_error("no CPU kernel has the activation " + name);
}

CrossEntropyProblem to_cross_entropy(py::handle p) {
  return {field<Tensor>(p, FF_NAME(logits)), field<Tensor>(p, FF_NAME(target)),
          field<Tensor>(p, FF_NAME(class_weight)), field<Index>(p, FF_NAME(ignore_index)),
          field<float>(p, FF_NAME(label_smoothing))};
}

template <class Kernel, class... Arguments>
auto call(Kernel kernel, const Arguments&... arguments) {
  const int threads = py::cast<int>(torch->thread_count());
  const py::gil_scoped_release release;
  return kernel(arguments..., threads);
}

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
  return found;
}

bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

using Object = py::handle;

void attention_forward(const Kernels& k, Object problem, Rate rate, Object out, Object remainder,
                       Object stats) {
  call(k.attention_forward, to_attention(problem, rate),
       AttentionOutputs{by_heads(to_result(out)), by_heads(to_result(remainder)),
                        by_heads(to_result(stats))});
}

void attention_backward(const Kernels& k, Object problem, Rate rate, Object out, Object remainder,
                        Object stats, Object grad_out, Object grad_query, Object grad_key,
                        Object grad_value, Object grad_bias) {
  call(k.attention_backward, to_attention(problem, rate),
       AttentionOutputs{by_heads(to_tensor(out)), by_heads(to_tensor(remainder)),
                        by_heads(to_tensor(stats))},
       AttentionGradients{by_heads(to_tensor(grad_out)), by_heads(to_result(grad_query)),
                          by_heads(to_result(grad_key)), by_heads(to_result(grad_value)),
                          to_tensor(grad_bias)});
}

// Nothing for whatever needs torch's dispatcher or autograd, or has no memory of its own to read.
std::optional<Tensor> to_plain_tensor(Object object) {
  if (!py::type::handle_of(object).is(torch->tensor_type) ||
      field<bool>(object, FF_NAME(requires_grad)) || !field<bool>(object, FF_NAME(is_cpu)) ||
      call_method(object, FF_NAME(is_neg)).cast<bool>()) {
    return {};
  }
  try {
    const Tensor t = to_tensor(object);
    if (t.rank == 4 && t.data) return t;
  } catch (const py::builtin_exception&) {
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
  return {};
}

bool broadcasts(const Tensor& mask, Index batch, Index heads, Index keys) {
  const auto fits = [&](int axis, Index size) {
    return mask.size[axis] == 1 || mask.size[axis] == size;
  };
  return fits(0, batch) && fits(1, heads) && fits(2, 1) && fits(3, keys);
}

// Attention for one query, from arguments that nobody has checked; None unless plainly valid.
py::object try_decoding_step(const Kernels& kernels, Object query, Object key, Object value,
                             Object mask, Object scale, bool grouped, Index most_head_size) {
  const auto q = to_plain_tensor(query);
  if (!q || q->size[2] != 1 || q->dtype > DType::kFloat16) return py::none();
  const auto k = to_plain_tensor(key), v = to_plain_tensor(value);
  const auto m = mask.is_none() ? Tensor{} : to_plain_tensor(mask);
  if (!k || !v || !m) return py::none();

  const Index batch = q->size[0], heads = q->size[1], size = q->size[3];
  const double factor = scale.is_none()              ? 1 / std::sqrt(double(size))
                        : PyFloat_Check(scale.ptr()) ? scale.cast<double>()
                                                     : NAN;
  const bool is_valid =
      k->dtype == q->dtype && v->dtype == q->dtype && std::equal(k->size, k->size + 4, v->size) &&
      k->size[0] == batch && k->size[3] == size && size <= most_head_size &&
      (grouped ? heads % k->size[1] == 0 : heads == k->size[1]) &&
      (!*m || (m->dtype == DType::kBool && broadcasts(*m, batch, heads, k->size[2]))) &&
      std::abs(factor) <= std::numeric_limits<float>::max();
  if (!is_valid) return py::none();

  const py::object out = call_method(query, FF_NAME(new_empty), py::int_(batch), py::int_(heads),
                                     py::int_(1), py::int_(size));
  AttentionProblem problem = {*q, *k, *v, *m};
  problem.window_left = problem.window_right = -1, problem.scale = factor;
  call(kernels.attention_forward, problem, AttentionOutputs{to_result(out)});
  return out;
}

void layer_norm_forward(const Kernels& k, Object problem, Rate rate, Object out, Object total,
                        Object stats) {
  call(k.layer_norm_forward, to_layer_norm(problem, rate),
       LayerNormOutputs{to_result(out), to_result(total), to_result(stats)});
}

void layer_norm_backward(const Kernels& k, Object problem, Rate rate, Object stats, Object grad_out,
                         Object grad_total, Object grad_x, Object grad_residual, Object grad_weight,
                         Object grad_bias) {
  call(k.layer_norm_backward, to_layer_norm(problem, rate), to_tensor(stats),
       LayerNormGradients{to_tensor(grad_out), to_tensor(grad_total), to_result(grad_x),
                          to_result(grad_residual), to_result(grad_weight), to_result(grad_bias)});
}

void activation_forward(const Kernels& k, Object problem, Rate rate, Object hidden) {
  call(k.activation_forward, to_activation(problem, rate), to_result(hidden));
}

void activation_backward(const Kernels& k, Object problem, Rate rate, Object grad, Object hidden,
                         Object grad_bias) {
  call(k.activation_backward, to_activation(problem, rate), to_tensor(grad), to_result(hidden),
       to_result(grad_bias));
}

void cross_entropy(const Kernels& k, Object problem, Object losses, Object row_scale) {
  call(k.cross_entropy, to_cross_entropy(problem), to_result(losses), to_tensor(row_scale));
}

void matmul(const Kernels& k, Object a, Object b, Object out, Object bias, bool accumulate) {
  call(k.matmul, MatmulProblem{to_tensor(a), to_tensor(b), to_tensor(bias), accumulate},
       to_result(out));
}

double spin_multiply_adds(const Kernels& k, Object dtype, Index rounds) {
  return call(k.spin_multiply_adds, to_dtype(dtype), rounds);
}

}  // namespace
}  // namespace ff

PYBIND11_MODULE(_cpu, module) {
  using namespace ff;
  torch = new Torch;
  py::class_<Kernels>(module, "Kernels", py::module_local())
      .def("attention_forward", attention_forward)
      .def("attention_backward", attention_backward)
      .def("try_decoding_step", try_decoding_step)
      .def("layer_norm_forward", layer_norm_forward)
      .def("layer_norm_backward", layer_norm_backward)
      .def("activation_forward", activation_forward)
      .def("activation_backward", activation_backward)
      .def("cross_entropy", cross_entropy)
      .def("matmul", matmul)
      .def("spin_multiply_adds", spin_multiply_adds);
  module.def("runnable_kernels", runnable_kernels);
  module.def("is_amd", is_amd);
  module.def("advise_huge_pages", [](py::handle tensor) { to_result(tensor); });
}
