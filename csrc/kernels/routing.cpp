#include <cmath>
#include <numeric>
#include <vector>

#include "kernels.h"

namespace ascend_llm {
namespace {

// Experts for each token, from an index with one entry for each (token, slot).
int64_t slots_per_token(const Tensor& row_index, int64_t tokens) {
  row_index.expect("row_index", DType::kInt32, {kAny});
  const int64_t slots = tokens ? row_index.shape[0] / tokens : 0;
  require(slots * tokens == row_index.shape[0], "row_index has ", row_index.shape[0],
          " entries, which is no multiple of ", tokens, " tokens");
  return slots;
}

// The best first; ties go to the lower id. Insertion leaves valid ids whatever the scores are.
void find_best(const float* scores, int64_t count, int64_t top_k, int32_t* ids) {
  for (int64_t id = 0; id < count; ++id) {
    int64_t place = std::min(id, top_k);
    for (; place > 0 && scores[id] > scores[ids[place - 1]]; --place) {
      if (place < top_k) ids[place] = ids[place - 1];
    }
    if (place < top_k) ids[place] = id;
  }
}

}  // namespace

void gating(Context& context, Tensor logits, bool renormalize, Output weights, Output expert_ids) {
  logits.expect("logits", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = logits.shape[0], experts = logits.shape[1];
  weights.expect("weights", DType::kFloat32, {tokens, kAny});
  const int64_t top_k = weights.shape[1];
  require(top_k >= 1 && top_k <= experts, "cannot choose ", top_k, " of ", experts, " experts");
  expert_ids.expect("expert_ids", DType::kInt32, {tokens, top_k});
  float* all_shares = context.scratch.reserve(tokens, experts);
  context.for_rows(tokens, experts * top_k, [&](int64_t token) {
    const float* scores = logits.at(token);
    int32_t* ids = expert_ids.at<int32_t>(token);
    find_best(scores, experts, top_k, ids);
    float* shares = all_shares + token * experts;
    float total = context.math.exp_and_sum(scores, scores[ids[0]], 1, experts, shares);
    if (renormalize && total == total) {
      total = 0;
      for (int64_t k = 0; k < top_k; ++k) total += shares[ids[k]];
    }
    for (int64_t k = 0; k < top_k; ++k) weights.at(token)[k] = shares[ids[k]] / total;
  });
}

void sigmoid_gating(Context& context, Tensor logits, Tensor bias, int64_t groups, int64_t top_groups,
                    bool renormalize, float scale, Output weights, Output expert_ids) {
  logits.expect("logits", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = logits.shape[0], experts = logits.shape[1];
  bias.expect("bias", DType::kFloat32, {experts});
  weights.expect("weights", DType::kFloat32, {tokens, kAny});
  require(top_groups >= 1 && top_groups <= groups && experts % groups == 0 && experts / groups >= 2,
          "cannot choose ", top_groups, " of ", groups, " equal groups of ", experts, " experts");
  const int64_t top_k = weights.shape[1], size = experts / groups;
  require(top_k >= 1 && top_k <= top_groups * size, "cannot choose ", top_k, " of ", top_groups * size,
          " experts");
  expert_ids.expect("expert_ids", DType::kInt32, {tokens, top_k});
  float* memory = context.scratch.reserve(tokens, 2 * (experts + groups));
  context.for_rows(tokens, experts * top_k, [&](int64_t token) {
    float *shares = memory + token * 2 * (experts + groups), *scores = shares + experts;
    float *group_scores = scores + experts, spoiled = 0;
    int32_t *ranked = reinterpret_cast<int32_t*>(group_scores + groups), *ids = expert_ids.at<int32_t>(token);
    for (int64_t expert = 0; expert < experts; ++expert) {
      shares[expert] = 1 / (1 + std::exp(-logits.at(token)[expert]));
      scores[expert] = shares[expert] + bias.at()[expert];
      spoiled += 0 * scores[expert];  // a NaN must show in the weights, also if its expert is not chosen
    }
    for (int64_t group = 0; group < groups; ++group) {
      int32_t two[2];
      find_best(scores + group * size, size, 2, two);
      group_scores[group] = scores[group * size + two[0]] + scores[group * size + two[1]];
    }
    find_best(group_scores, groups, groups, ranked);
    for (int64_t rank = top_groups; rank < groups; ++rank)
      std::fill_n(scores + ranked[rank] * size, size, -INFINITY);
    find_best(scores, experts, top_k, ids);
    float total = 1e-20f;
    for (int64_t k = 0; k < top_k; ++k) total += shares[ids[k]];
    for (int64_t k = 0; k < top_k; ++k)
      weights.at(token)[k] = shares[ids[k]] / (renormalize ? total : 1) * scale + spoiled;
  });
}

void forward_permutation(Context&, Tensor expert_ids, Output row_index, Output counts) {
  counts.expect("counts", DType::kInt64, {kAny});
  row_index.expect("row_index", DType::kInt32, {kAny});
  const int64_t experts = counts.shape[0], rows = row_index.shape[0];
  const int32_t* ids = expert_ids.expect_indices("expert_ids", rows, 0, experts);
  std::vector<int64_t> next_row(experts + 1);
  for (int64_t i = 0; i < rows; ++i) ++next_row[ids[i] + 1];
  std::copy_n(next_row.begin() + 1, experts, counts.at<int64_t>());
  std::partial_sum(next_row.begin(), next_row.end(), next_row.begin());
  for (int64_t i = 0; i < rows; ++i) row_index.at<int32_t>()[i] = next_row[ids[i]]++;
}

void narrow_routing(Context&, Tensor row_index, Tensor counts, int64_t first, Output own_index,
                    Output own_counts) {
  counts.expect("counts", DType::kInt64, {kAny});
  own_counts.expect("own_counts", DType::kInt64, {kAny});
  row_index.expect("row_index", DType::kInt32, {kAny});
  own_index.expect("own_index", DType::kInt32, {row_index.shape[0]});
  const int64_t own = own_counts.shape[0], rows = row_index.shape[0];
  require(first >= 0 && first <= counts.shape[0] - own, own, " experts from ", first, " on are not among ",
          counts.shape[0]);
  int64_t start = 0, end = 0;
  for (int64_t expert = 0; expert < first + own; ++expert) {
    const int64_t count = counts.at<int64_t>()[expert];
    require(count >= 0 && count <= rows - end, "counts[", expert, "] is ", count, ", but ", rows - end,
            " rows are left");
    end += count;
    if (expert < first) start = end;
  }
  std::copy_n(counts.at<int64_t>() + first, own, own_counts.at<int64_t>());
  for (int64_t i = 0; i < rows; ++i) {
    const int32_t row = row_index.at<int32_t>()[i];
    own_index.at<int32_t>()[i] = row >= start && row < end ? row - start : kElsewhere;
  }
}

void expand_rows(Context& context, Tensor x, Tensor row_index, Output expanded) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = x.shape[0], size = x.shape[1], top_k = slots_per_token(row_index, tokens);
  expanded.expect("expanded", DType::kFloat32, {tokens * top_k, size});
  const int32_t* index = row_index.expect_indices("row_index", tokens * top_k, kElsewhere, tokens * top_k);
  bool* taken = context.scratch.reserve<bool>(tokens, top_k);
  std::fill_n(taken, tokens * top_k, false);
  for (int64_t i = 0; i < tokens * top_k; ++i) {
    if (index[i] == kElsewhere) continue;
    require(!taken[index[i]], "row_index names row ", index[i], " twice");
    taken[index[i]] = true;
  }
  context.for_rows(tokens * top_k, size, [&](int64_t i) {
    if (index[i] != kElsewhere) std::copy_n(x.at(i / top_k), size, expanded.at(index[i]));
    if (!taken[i]) std::fill_n(expanded.at(i), size, 0.f);
  });
}

void finalize(Context& context, Tensor rows, Tensor row_index, Tensor weights, Output out) {
  rows.expect("rows", DType::kFloat32, {kAny, kAny});
  weights.expect("weights", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = weights.shape[0], top_k = weights.shape[1], size = rows.shape[1];
  const int32_t* index = row_index.expect_indices("row_index", tokens * top_k, kElsewhere, rows.shape[0]);
  out.expect("out", DType::kFloat32, {tokens, size});
  context.for_rows(tokens, top_k * size, [&](int64_t token) {
    float* sum = out.at(token);
    std::fill_n(sum, size, 0.f);
    for (int64_t k = 0; k < top_k; ++k) {
      if (index[token * top_k + k] == kElsewhere) continue;
      context.math.add_scaled(sum, rows.at(index[token * top_k + k]), weights.at(token)[k], size, sum);
    }
  });
}

}  // namespace ascend_llm
