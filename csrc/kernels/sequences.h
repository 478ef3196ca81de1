// What all kinds of attention share: the sequences of a step, and sums of values over spans of their keys.
#pragma once

#include <cmath>
#include <vector>

#include "context.h"

namespace ascend_llm {

constexpr int64_t kPageSize = kPanelWidth;
constexpr int64_t kKeysPerSpan = 512;                       // a task's scores stay in the L2 cache
constexpr int64_t kScoreStride = kKeysPerSpan + kPageSize;  // spreads rows over the cache sets

struct Sequence {
  const int32_t* pages;
  int64_t first_token;  // in the step
  int64_t cached;       // keys from earlier steps
  int64_t queries;
  int64_t mask_row;  // of its first token; negative if it is causal

  int32_t slot(int64_t place) const { return pages[place / kPageSize] * kPageSize + place % kPageSize; }

  // Calls body(place) for the keys from `start` on that a query sees, in ascending order.
  template <class Body>
  void for_seen(const OptionalTensor& tree_mask, int64_t query, int64_t start, Body body) const {
    const uint32_t* words = mask_row < 0 ? nullptr : tree_mask->at<uint32_t>(mask_row + query);
    for (int64_t place = start; place <= cached + query; ++place) {
      const int64_t node = place - cached;
      if (!words || node < 0 || words[node / 32] >> node % 32 & 1) body(place);
    }
  }
};

inline void expect_tree(const Tensor& tree_mask, int64_t first_row, int64_t nodes) {
  require(nodes <= tree_mask.shape[1] * 32, "tree_mask has too few words for a tree of ", nodes, " tokens");
  for (int64_t node = 0; node < nodes; ++node) {
    const int32_t* words = tree_mask.at<int32_t>(first_row + node);
    bool valid = static_cast<uint32_t>(words[node / 32]) >> node % 32 == 1;
    for (int64_t word = node / 32 + 1; word < tree_mask.shape[1]; ++word) valid &= words[word] == 0;
    require(valid, "row ", first_row + node, " of tree_mask must see itself and no later token");
  }
}

inline std::vector<Sequence> read_sequences(int64_t tokens, int64_t cache_pages, const Tensor& page_table,
                                            const Tensor& query_lengths, const Tensor& kv_lengths,
                                            const OptionalTensor& tree_mask) {
  require(cache_pages <= INT32_MAX / kPageSize, "the cache has more slots than an int32 can number");
  page_table.expect("page_table", DType::kInt32, {kAny, kAny});
  const int64_t sequences = page_table.shape[0];
  const int32_t* query_counts = query_lengths.expect_indices("query_lengths", sequences, 1, tokens + 1);
  const int32_t* key_counts =
      kv_lengths.expect_indices("kv_lengths", sequences, 1, page_table.shape[1] * kPageSize + 1);
  if (tree_mask) tree_mask->expect("tree_mask", DType::kInt32, {kAny, kAny});
  const int64_t causal_tokens = tokens - (tree_mask ? tree_mask->shape[0] : 0);
  require(causal_tokens >= 0, "tree_mask has more rows than there are tokens");

  std::vector<Sequence> read;
  int64_t token = 0;
  for (int64_t sequence = 0; sequence < sequences; token += query_counts[sequence++]) {
    const int64_t count = query_counts[sequence], length = key_counts[sequence];
    require(count <= length, "sequence ", sequence, " has ", count, " queries but only ", length, " keys");
    require(token + count <= tokens, "query_lengths sum to more than the ", tokens, " tokens");
    require(token >= causal_tokens || token + count <= causal_tokens, "tree_mask must cover whole sequences");
    if (token >= causal_tokens) expect_tree(*tree_mask, token - causal_tokens, count);
    const int32_t* pages = page_table.at<int32_t>(sequence);
    for (int64_t i = 0; i < ceil_div(length, kPageSize); ++i) {
      require(pages[i] >= 0 && pages[i] < cache_pages, "page_table[", sequence, ", ", i, "] is ", pages[i],
              ", outside a cache of ", cache_pages, " pages");
    }
    read.push_back({pages, token, length - count, count, token - causal_tokens});
  }
  require(token == tokens, "query_lengths sum to ", token, ", not to the ", tokens, " tokens");
  return read;
}

// For each row, over some of its keys: the highest score, and sums weighted by exp(score - that).
struct Part {
  float *sums, *peaks, *totals;  // [rows, size], [rows], [rows]; a total of 0 means no keys

  static int64_t floats(int64_t rows, int64_t size) { return rows * size + 2 * round_up(rows, 16); }
  static Part at(float* memory, int64_t rows, int64_t size) {
    return {memory, memory + rows * size, memory + rows * size + round_up(rows, 16)};
  }

  void merge(const Part& later, int64_t rows, int64_t size, float scale) const {
    for (int64_t row = 0; row < rows; ++row) {
      if (later.totals[row] == 0) continue;
      const float rise = (later.peaks[row] - peaks[row]) * scale;  // a NaN reaches the sums
      const float old_share = rise > 0 ? std::exp(-rise) : 1, new_share = rise > 0 ? 1 : std::exp(rise);
      if (rise > 0) peaks[row] = later.peaks[row];
      totals[row] = totals[row] * old_share + later.totals[row] * new_share;
      for (int64_t i = row * size; i < (row + 1) * size; ++i)
        sums[i] = sums[i] * old_share + later.sums[i] * new_share;
    }
  }
};

}  // namespace ascend_llm
