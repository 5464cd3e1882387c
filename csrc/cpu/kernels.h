// The entry points of one instruction set's build; `Kernels` in api.h gathers them.
#pragma once

#include "api.h"

namespace ff::FF_ISA {

void attention_forward(const AttentionProblem&, const AttentionOutputs&, int threads);
void attention_backward(const AttentionProblem&, const AttentionOutputs&, const AttentionGradients&,
                        int threads);

// The two paths of attention_forward.
bool is_decoding_step(const AttentionProblem&);
void attention_decode(const AttentionProblem&, const AttentionOutputs&, int threads);
void attention_tiled(const AttentionProblem&, const AttentionOutputs&, int threads);

void layer_norm_forward(const LayerNormProblem&, const LayerNormOutputs&, int threads);
void layer_norm_backward(const LayerNormProblem&, const Tensor& stats, const LayerNormGradients&,
                         int threads);
void activation_forward(const ActivationProblem&, const Tensor& hidden, int threads);
void activation_backward(const ActivationProblem&, const Tensor& grad, const Tensor& hidden,
                         const Tensor& grad_bias, int threads);
void gate_forward(const ActivationProblem&, const Tensor& hidden, int threads);
void gate_backward(const ActivationProblem&, const Tensor& grad_hidden,
                   const Tensor& grad_projected, const Tensor& hidden, int threads);
void rotary(const RotaryProblem&, const Tensor& out, int threads);
void cross_entropy(const CrossEntropyProblem&, const Tensor& losses, const Tensor& row_scale,
                   int threads);
void column_sums(const Tensor& matrix, const Tensor& sums, int threads);
void adam(const AdamProblem&, const Tensor& sums, const Tensor& outcome, int threads);

void matmul(const MatmulProblem&, const Tensor& out, int threads);
// Its path for a layer's weights and a few tokens.
bool has_few_rows(const MatmulProblem&, const Tensor& out);
void matmul_few_rows(const MatmulProblem&, const Tensor& out, int threads);

}  // namespace ff::FF_ISA
