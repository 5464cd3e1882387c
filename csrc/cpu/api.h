// What the binding and the kernels share. fastformer/backends/reference states each op's
// contract; the op layer has checked every shape before a pointer gets here.
#pragma once

#include <cstdint>
#include <iterator>

namespace ff {

using Index = std::int64_t;

enum class DType { kFloat32, kBFloat16, kFloat16, kBool, kInt32, kInt64 };

constexpr int size_of(DType dtype) {
  constexpr int kSizes[] = {4, 2, 2, 1, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

// A borrowed tensor of up to four axes. Strides count elements, and are 0 along axes of size 1,
// so that such axes broadcast.
struct Tensor {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int rank = -1;  // -1 for None
  Index size[4] = {1, 1, 1, 1};
  Index stride[4] = {};

  explicit operator bool() const { return rank >= 0; }
  Index elements() const { return size[0] * size[1] * size[2] * size[3]; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

struct Dropout {
  std::uint64_t seed = 0;
  int threshold = 0;  // an element whose 16 random bits are below this is dropped
  float keep_scale = 1;
};

// Tensors are [B, H, L, D]; packed ones are [1, H, tokens, D].
struct AttentionProblem {
  Tensor query, key, value, mask, bias, alibi_slopes, cu_seqlens_q, cu_seqlens_k;
  Index window_left, window_right;  // negative for unbounded
  bool top_left;
  float scale, softcap;
  Dropout dropout;
  Tensor relative_bias;
  bool amx = false;  // bf16 products run on AMX's tiles
};

struct AttentionOutputs {
  Tensor out, remainder;
  Tensor stats;  // per row: the largest score, and 1 / sum of exp(score - largest); optional
};

struct AttentionGradients {
  Tensor out, query, key, value, bias, relative_bias;
};

struct Norm {
  bool centred;  // RMSNorm is LayerNorm with the mean taken as zero
  float eps, weight_offset;
};

struct LayerNormProblem {
  Tensor x, residual, weight, bias;
  Dropout dropout;
  Norm norm;
  bool summed;
};

struct LayerNormOutputs {
  Tensor out, total, stats, copy;
};

struct LayerNormGradients {
  Tensor out, total, x, residual, weight, bias, x_sums;
};

enum class Activation { kRelu, kGelu, kGeluTanh, kSilu, kReluSquared };
constexpr const char* kActivationNames[] = {"relu", "gelu", "gelu_tanh", "silu", "relu_squared"};

struct ActivationProblem {
  Tensor projected;
  Activation activation;
  Dropout dropout;
};

struct RotaryProblem {
  Tensor x, cos, sin;
  bool interleaved, inverse;
};

struct CrossEntropyProblem {
  Tensor logits, target, class_weight;
  Index ignore_index;
  float label_smoothing;
};

struct MatmulProblem {
  Tensor a, b, bias;
  bool accumulate;
  bool amx = false;  // bf16 products run on AMX's tiles
};

// fastformer/backends/reference/adam.py describes the tables.
struct AdamProblem {
  Tensor places, options, scale, overflowed;
  Index chunks;
  float max_norm;
  DType copy_dtype;
};

// One instruction set's build of the kernels. The last argument is the number of threads.
struct Kernels {
  void (*attention_forward)(const AttentionProblem&, const AttentionOutputs&, int);
  void (*attention_backward)(const AttentionProblem&, const AttentionOutputs&,
                             const AttentionGradients&, int);
  void (*layer_norm_forward)(const LayerNormProblem&, const LayerNormOutputs&, int);
  void (*layer_norm_backward)(const LayerNormProblem&, const Tensor& stats,
                              const LayerNormGradients&, int);
  void (*activation_forward)(const ActivationProblem&, const Tensor& hidden, int);
  void (*activation_backward)(const ActivationProblem&, const Tensor& grad, const Tensor& hidden,
                              const Tensor& grad_bias, int);
  void (*gate_forward)(const ActivationProblem&, const Tensor& hidden, int);
  void (*gate_backward)(const ActivationProblem&, const Tensor& grad_hidden,
                        const Tensor& grad_projected, const Tensor& hidden, int);
  void (*rotary)(const RotaryProblem&, const Tensor& out, int);
  void (*cross_entropy)(const CrossEntropyProblem&, const Tensor& losses, const Tensor& row_scale,
                        int);
  void (*column_sums)(const Tensor& matrix, const Tensor& sums, int);
  void (*matmul)(const MatmulProblem&, const Tensor& out, int);
  void (*adam)(const AdamProblem&, const Tensor& sums, const Tensor& outcome, int);
  // Runs multiply-adds from registers alone, and returns the number of operations done.
  double (*spin_multiply_adds)(DType, Index rounds, int);
};

}  // namespace ff
