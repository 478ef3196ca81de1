// Every kernel checks all its arguments, indices included, and throws std::invalid_argument before it
// writes anything. Activations are float32 and indices int32. Weights and KV caches are float32, float16
// or bfloat16, in the panels that simd/arithmetic.h describes. An output must not share memory with
// indices, which are checked only once.
#pragma once

#include "context.h"

namespace ascend_llm {

// ---- weights.cpp

// Writes weight [outputs, depth] into zeroed panels [panel_count, padded depth, 16], from first_output on.
// It also takes int8.
void pack_weight(Context&, Tensor weight, int64_t first_output, Output panels);

// Writes weight [out, in] transposed into stack [experts, in, width], from first_column on.
void stack_expert(Context&, Tensor weight, int64_t expert, int64_t first_column, Output stack);

// out[tokens, depth] = scale * the rows token_ids of a packed matrix.
void embed(Context&, Tensor panels, int64_t vocab_size, Tensor token_ids, float scale, Output out);

// ---- matmul.cpp

// out[rows, outputs] = (x[rows, depth] * transpose(weight) + bias) / divisor
void linear(Context&, Tensor x, Tensor panels, OptionalTensor bias, float divisor, Output out);

// The first counts[0] rows of x meet expert 0, and so on; counts is int64. Rows left over become zero.
void grouped_matmul(Context&, Tensor x, Tensor panels, Tensor counts, Output out);

// The same two with int8 panels, as backends/w8a8.py defines them. scales and the int32 integer_bias
// are [outputs]. Without `input`, a static scale and offset, each row has its own scale.
void int8_linear(Context&, Tensor x, Tensor panels, Tensor scales, OptionalTensor integer_bias,
                 OptionalTensor input, OptionalTensor bias, float divisor, Output out);

// scales, integer_bias and input have a row for each expert.
void int8_grouped_matmul(Context&, Tensor x, Tensor panels, Tensor scales, OptionalTensor integer_bias,
                         OptionalTensor input, Tensor counts, Output out);

// ---- int4.cpp
//
// `form` is five int32: the depth; the groups; the ScaleType; whether there are zeros; and how activations
// are rounded, which is 0 for not noticeably, 1 to int8 in blocks, or 2 to int8 with one scale for a row.

// Writes values [outputs, depth] and zeros [outputs, groups], both from 0 to 15, and their scales into zeroed
// int8 panels [panel_count, bytes], from first_output on.
void pack_int4(Context&, Tensor values, Tensor scales, OptionalTensor zeros, Tensor form,
               int64_t first_output, Output panels);

// As linear and grouped_matmul. order [depth], for each expert, is the column of x that each weight takes.
void int4_linear(Context&, Tensor x, Tensor panels, OptionalTensor order, Tensor form, OptionalTensor bias,
                 float divisor, Output out);
void int4_grouped_matmul(Context&, Tensor x, Tensor panels, OptionalTensor order, Tensor form, Tensor counts,
                         Output out);

// ---- rowwise.cpp

// x: [tokens, heads, size]
void add_bias(Context&, Tensor bias, Output x);

// x and out: [tokens, heads, size]
void rms_norm(Context&, Tensor x, Tensor weight, float epsilon, Output out);

// sum = residual + scale * branch; normed = rms_norm(sum)
void add_rms_norm(Context&, Tensor residual, Tensor branch, float scale, Tensor weight, float epsilon,
                  Output normed, Output sum);

// x: [tokens, heads, size]; cos, sin: [tokens, half]; scale: [tokens]. Pairs j with j + half, and does not
// turn what follows those pairs.
void rope(Context&, Tensor x, Tensor cos, Tensor sin, OptionalTensor scale, Output out);

// Of the first `turned` numbers of each head, puts the even ones first. RoPE then pairs what were neighbours.
void deinterleave(Context&, Tensor x, int64_t turned, Output out);

// x: [rows, size]
void subtract_mean(Context&, Tensor x, Output out);

// out[b, a] = x[a, b], of three axes
void swap_axes(Context&, Tensor x, Output out);

// gate_up: [rows, 2 * width], gate first.
void swiglu(Context&, Tensor gate_up, Output out);

// out = x * silu(gate) or x * sigmoid(gate), each [tokens, heads, size]
void apply_gate(Context&, Tensor x, Tensor gate, bool silu, Output out);
// out = x + sigmoid(gate) * addend, with gate [tokens, 1], or x + addend
void add_gated(Context&, Tensor x, Tensor addend, OptionalTensor gate, Output out);
void take_rows(Context&, Tensor x, Tensor rows, Output out);

// ---- routing.cpp

// Softmax over all experts, then the heaviest first; ties go to the lower id.
void gating(Context&, Tensor logits, bool renormalize, Output weights, Output expert_ids);

// backends/shapes.py describes this routing. bias: [experts].
void sigmoid_gating(Context&, Tensor logits, Tensor bias, int64_t groups, int64_t top_groups,
                    bool renormalize, float scale, Output weights, Output expert_ids);

// row_index[t * K + k] is the rank of (t, k) in a stable sort by expert; counts is int64 [experts].
void forward_permutation(Context&, Tensor expert_ids, Output row_index, Output counts);

// In a row index, stands for an expert on another rank. Such entries are skipped.
constexpr int32_t kElsewhere = -1;

// The routing as seen by a rank that holds the experts from `first` on, one for each of own_counts.
void narrow_routing(Context&, Tensor row_index, Tensor counts, int64_t first, Output own_index,
                    Output own_counts);

// expanded[row_index[t * K + k]] = x[t]; no row may be named twice, and those not named become zero.
void expand_rows(Context&, Tensor x, Tensor row_index, Output expanded);

// out[t] = sum over k of weights[t, k] * rows[row_index[t * K + k]]
void finalize(Context&, Tensor rows, Tensor row_index, Tensor weights, Output out);

// ---- attention.cpp
// A page holds 16 tokens. With size = head size rounded up to 16, keys are [kv_heads, pages, size, 16],
// one panel a page, and values are [kv_heads, pages, 16, size]. The padding must be zero.

void write_kv(Context&, Tensor key, Tensor value, Tensor slots, Output keys, Output values);

// Copies in order, so a target may be an earlier copy's source.
void move_kv(Context&, Tensor sources, Tensor targets, Output keys, Output values);

// query, out: [tokens, heads, head size]. Sequence s has query_lengths[s] tokens, the last of its
// kv_lengths[s]. The step's last tokens follow the rows of tree_mask [tree tokens, words]; the rest are
// causal.
void attention(Context&, Tensor query, Tensor keys, Tensor values, Tensor page_table, Tensor query_lengths,
               Tensor kv_lengths, OptionalTensor tree_mask, float scale, Output out);

// Bit j % 32 of words[row, j / 32] is mask[row, j].
void pack_mask(Context&, Tensor mask, Output words);

// ---- latent.cpp
// A cache is [pages, 16, size rounded up to 16], and its padding must be zero. Sequences are as for
// attention.

// x: [tokens, size]
void write_rows(Context&, Tensor x, Tensor slots, Output cache);

// A key scores the sum over heads of weight * relu(query * key). selected [tokens, most] gets the positions
// of each token's best keys in its own text, ascending, and then -1. Ties go to the earlier one.
void select_keys(Context&, Tensor query, Tensor weights, Tensor cache, Tensor page_table,
                 Tensor query_lengths, Tensor kv_lengths, OptionalTensor tree_mask, Output selected);

// A key is a latent and a rotary key, and the latent is also the value. query, out: [tokens, heads, size].
void latent_attention(Context&, Tensor query, Tensor rotary_query, Tensor latents, Tensor rotary_keys,
                      Tensor page_table, Tensor query_lengths, Tensor kv_lengths, OptionalTensor tree_mask,
                      OptionalTensor selected, float scale, Output out);

// ---- recurrence.cpp
// backends/step.py describes runs, parents, log_rows and commits. A layer has these, all in float32:
//   windows [slots, width - 1, channels]      the convolution's last inputs
//   states [slots, heads * strips, key size, 32]
//   logged_inputs [rows, channels], logged_keys [rows, key heads, key size],
//   logged_updates [rows, heads * strips, 32], logged_decays [rows, heads]

constexpr int64_t kMaxConvolutionWidth = 16;
// out = silu(the causal convolution of x [tokens, channels] with weight [channels, width])
void convolve(Context&, Tensor x, Tensor weight, Tensor runs, Tensor parents, Tensor log_rows, Output windows,
              Output logged_inputs, Output out);
// beta = sigmoid(b); log_decay = -exp(a_log) * softplus(a + dt_bias); each [tokens, heads]
void delta_gates(Context&, Tensor b, Tensor a, Tensor a_log, Tensor dt_bias, Output beta, Output log_decay);
// query, key: [tokens, key heads, key size]; value, out, updates: [tokens, heads, value size]
void delta_rule(Context&, Tensor query, Tensor key, Tensor value, Tensor beta, Tensor log_decay, Tensor runs,
                Tensor parents, Tensor log_rows, Output states, Output logged_keys, Output logged_updates,
                Output logged_decays, Output out, std::optional<Output> updates);
// Makes the commits in order.
void commit_drafts(Context&, Tensor commits, Output windows, Tensor logged_inputs, Output states,
                   Tensor logged_keys, Tensor logged_updates, Tensor logged_decays);

// ---- sampling.cpp

// settings: [rows, 5] of temperature, top_k, top_p, min_p and a uniform number in [0, 1).
// masks: for each of mask_rows, bit t % 32 of word t / 32 allows token t.
// Penalty i turns logit penalty_tokens[i] of row penalty_rows[i] (ascending) by penalty_amounts[i]: a
// repetition factor, then a subtrahend. tokens: [rows, 2], the draw and the raw argmax; -1 if not finite.
void sample(Context&, Tensor logits, Tensor settings, Tensor penalty_rows, Tensor penalty_tokens,
            Tensor penalty_amounts, Tensor mask_rows, Tensor masks, Output tokens);

// Column 0 of logprobs and ids is for tokens[row]: its log-probability and its rank, from 1.
// The other columns are the likeliest tokens, in order.
void score(Context&, Tensor logits, Tensor tokens, Output logprobs, Output ids);

}  // namespace ascend_llm
