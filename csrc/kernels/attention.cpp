// A query's scores are laid out by each key's place in its own sequence, and its values are added in that
// order. So the result has the same bits whatever slots the keys are in and whichever queries share a task.
#include <cmath>
#include <vector>

#include "kernels.h"

namespace ascend_llm {
namespace {

constexpr int64_t kPageSize = kPanelWidth;
constexpr int64_t kRowsPerTask = 24;  // their scores stay in the L2 cache up to some thousand keys
constexpr int64_t kKeysPerPass = 64;  // their values stay in the L1 cache for all row tiles

struct CacheShape {
  int64_t kv_heads, slots, size;
};

CacheShape expect_cache(const Tensor& keys, const Tensor& values) {
  keys.expect_contiguous("keys", keys.dtype, {kAny, kAny, kAny, kPageSize});
  values.expect_contiguous("values", keys.dtype, {keys.shape[0], keys.shape[1], kPageSize, keys.shape[2]});
  require(keys.shape[0] > 0 && keys.shape[2] > 0 && keys.shape[2] % kPanelWidth == 0,
          "the cache needs a KV head, and a head size padded to a multiple of ", kPanelWidth);
  require(keys.shape[1] <= INT32_MAX / kPageSize, "the cache has more slots than an int32 can number");
  return {keys.shape[0], keys.shape[1] * kPageSize, keys.shape[2]};
}

void expect_head_size(int64_t head_size, const CacheShape& cache) {
  require(round_up(head_size, kPanelWidth) == cache.size, "heads of size ", head_size,
          " do not fit a cache of padded size ", cache.size);
}

template <class T>
T& key_at(const Tensor& keys, int64_t head, int64_t slot, int64_t d) {
  return keys.at<T>(head, slot / kPageSize)[panel_offset<T>(slot % kPageSize, d)];
}

template <class T>
T* value_at(const Tensor& values, int64_t head, int64_t slot) {
  return values.at<T>(head) + slot * values.shape[3];
}

// Consecutive queries of one sequence.
struct Block {
  const int32_t* pages;
  int64_t first_token;  // of the sequence, in the step
  int64_t cached;       // keys from earlier steps
  int64_t first, end;   // queries, counted from first_token
  int64_t mask_row;     // of the sequence's first token; negative if it is causal

  int32_t slot(int64_t place) const { return pages[place / kPageSize] * kPageSize + place % kPageSize; }
};

bool bit_is_set(const int32_t* words, int64_t bit) {
  return static_cast<uint32_t>(words[bit / 32]) >> bit % 32 & 1;
}

template <class T>
class Attention {
 public:
  Attention(Context& context, const Tensor& query, const Tensor& keys, const Tensor& values,
            const OptionalTensor& tree_mask, float scale, const Output& out)
      : context_(context),
        math_(products(context.math, T{})),
        query_(query),
        keys_(keys),
        values_(values),
        tree_mask_(tree_mask),
        scale_(scale),
        out_(out),
        group_(query.shape[1] / keys.shape[0]),
        size_(keys.shape[2]) {}

  void run(const std::vector<Block>& blocks) {
    int64_t rows = 0, length = 0;
    for (const Block& block : blocks) {
      rows = std::max(rows, (block.end - block.first) * group_);
      length = std::max(length, block.cached + block.end);
    }
    stride_ = (ceil_div(length, kPageSize) | 1) * kPageSize;  // odd, to spread rows over the cache sets
    const int64_t floats = rows * (2 * size_ + stride_) + round_up(rows, 16);
    const int threads = context_.pool.threads();
    float* memory = context_.scratch.reserve(threads, floats + stride_);
    int32_t* slots = reinterpret_cast<int32_t*>(memory + threads * floats);
    const int64_t block_count = blocks.size();
    context_.pool.run(block_count * keys_.shape[0], [&](int64_t task, int thread) {
      float* own = memory + thread * floats;
      const Workspace workspace{own, own + rows * size_, own + 2 * rows * size_,
                                own + rows * (2 * size_ + stride_), slots + thread * stride_};
      attend(blocks[block_count - 1 - task % block_count], task / block_count, workspace);  // long ones first
    });
  }

 private:
  // A row is one query head of one token; the heads that share a KV head are adjacent rows.
  struct Workspace {
    float *queries, *sums;  // [rows, size]
    float* scores;          // [rows, stride]
    float* totals;          // [rows]
    int32_t* slots;         // [stride]
  };

  void attend(const Block& block, int64_t kv_head, const Workspace& work) const {
    const int64_t rows = (block.end - block.first) * group_, head_size = query_.shape[2];
    const auto in_step = [&](const Tensor& tensor, int64_t row) {
      return tensor.at(block.first_token + block.first + row / group_, kv_head * group_ + row % group_);
    };
    for (int64_t row = 0; row < rows; ++row) {
      math_.prepare_row(in_step(query_, row), head_size, size_, work.queries + row * size_);
    }
    score_keys(block, kv_head, rows, work);

    // All queries of the block see the first `shared` keys; each has its own tail after them.
    const int64_t shared = block.cached + (block.mask_row < 0 ? block.first + 1 : 0);
    for (int64_t query = block.first; query < block.end; ++query) {
      for (int64_t row = (query - block.first) * group_, end = row + group_; row < end; ++row) {
        float* scores = work.scores + row * stride_;
        int64_t length = shared;
        for_tail(block, query, shared, [&](int64_t place) { scores[length++] = scores[place]; });
        const float peak = context_.math.finite_max(scores, length);
        work.totals[row] = context_.math.exp_and_sum(scores, peak, scale_, length, scores);
      }
    }

    std::fill_n(work.sums, rows * size_, 0.f);
    const auto add_values = [&](int64_t row, int64_t row_count, int64_t place, int64_t count) {
      math_.add_weighted({work.scores + row * stride_ + place, stride_, row_count, values_.at<T>(kv_head),
                          work.slots, count, size_, work.sums + row * size_});
    };
    for (int64_t place = 0; place < shared; place += kKeysPerPass) {
      const int64_t count = std::min(kKeysPerPass, shared - place);
      for (int64_t i = 0; i < count; ++i) work.slots[i] = block.slot(place + i);
      add_values(0, rows, place, count);
    }
    for (int64_t query = block.first; query < block.end; ++query) {
      int64_t count = 0;
      for_tail(block, query, shared, [&](int64_t place) { work.slots[count++] = block.slot(place); });
      if (count) add_values((query - block.first) * group_, group_, shared, count);
    }

    for (int64_t row = 0; row < rows; ++row) {
      float* out = in_step(out_, row);
      const float total = work.totals[row];
      for (int64_t d = 0; d < head_size; ++d) out[d] = work.sums[row * size_ + d] / total;
    }
  }

  // Whole pages are scored. What lies past a query's last key is never looked at.
  void score_keys(const Block& block, int64_t kv_head, int64_t rows, const Workspace& work) const {
    const int64_t pages = ceil_div(block.cached + block.end, kPageSize);
    PanelProduct<T> product{work.queries, size_, rows, size_, {}, 0, nullptr, stride_, nullptr};
    for (int64_t page = 0; page < pages; page += kPanelsPerGroup) {
      product.panel_count = std::min(kPanelsPerGroup, pages - page);
      for (int64_t p = 0; p < product.panel_count; ++p)
        product.panels[p] = keys_.at<T>(kv_head, block.pages[page + p]);
      // A sequence's pages mostly lie side by side. After the last keys come the first values.
      const int64_t next = page + kPanelsPerGroup;
      product.upcoming =
          next < pages ? keys_.at<T>(kv_head, block.pages[next]) : values_.at<T>(kv_head, block.pages[0]);
      product.out = work.scores + page * kPageSize;
      math_.multiply(product);
    }
  }

  // Calls body(place) for the keys from `shared` on that a query sees, in ascending order.
  template <class Body>
  void for_tail(const Block& block, int64_t query, int64_t shared, Body body) const {
    const int32_t* words = block.mask_row < 0 ? nullptr : tree_mask_->at<int32_t>(block.mask_row + query);
    for (int64_t place = shared; place <= block.cached + query; ++place) {
      if (!words || bit_is_set(words, place - block.cached)) body(place);
    }
  }

  Context& context_;
  const Products<T>& math_;
  const Tensor &query_, &keys_, &values_;
  const OptionalTensor& tree_mask_;
  const float scale_;
  const Output& out_;
  const int64_t group_, size_;
  int64_t stride_ = 0;
};

void expect_tree(const Tensor& tree_mask, int64_t first_row, int64_t nodes) {
  require(nodes <= tree_mask.shape[1] * 32, "tree_mask has too few words for a tree of ", nodes, " tokens");
  for (int64_t node = 0; node < nodes; ++node) {
    const int32_t* words = tree_mask.at<int32_t>(first_row + node);
    bool valid = static_cast<uint32_t>(words[node / 32]) >> node % 32 == 1;
    for (int64_t word = node / 32 + 1; word < tree_mask.shape[1]; ++word) valid &= words[word] == 0;
    require(valid, "row ", first_row + node, " of tree_mask must see itself and no later token");
  }
}

}  // namespace

void write_kv(Context& context, Tensor key, Tensor value, Tensor slots, Output keys, Output values) {
  const CacheShape cache = expect_cache(keys, values);
  key.expect("key", DType::kFloat32, {kAny, cache.kv_heads, kAny});
  const int64_t tokens = key.shape[0], head_size = key.shape[2];
  expect_head_size(head_size, cache);
  value.expect("value", DType::kFloat32, {tokens, cache.kv_heads, head_size});
  const int32_t* slot_of = slots.expect_indices("slots", tokens, 0, cache.slots);
  with_float_type("keys", keys, [&](auto zero) {
    using T = decltype(zero);
    context.for_rows(cache.kv_heads, 2 * tokens * head_size, [&](int64_t head) {
      for (int64_t token = 0; token < tokens; ++token) {
        const float *new_key = key.at(token, head), *new_value = value.at(token, head);
        const int64_t slot = slot_of[token];
        T* stored_value = value_at<T>(values, head, slot);
        for (int64_t d = 0; d < head_size; ++d) narrow(new_key[d], key_at<T>(keys, head, slot, d));
        for (int64_t d = 0; d < head_size; ++d) narrow(new_value[d], stored_value[d]);
      }
    });
  });
}

void move_kv(Context&, Tensor sources, Tensor targets, Output keys, Output values) {
  const CacheShape cache = expect_cache(keys, values);
  const int32_t* from = sources.expect_indices("sources", kAny, 0, cache.slots);
  const int32_t* to = targets.expect_indices("targets", sources.shape[0], 0, cache.slots);
  with_float_type("keys", keys, [&](auto zero) {
    using T = decltype(zero);
    for (int64_t head = 0; head < cache.kv_heads; ++head) {
      for (int64_t i = 0; i < sources.shape[0]; ++i) {
        for (int64_t d = 0; d < cache.size; ++d)
          key_at<T>(keys, head, to[i], d) = key_at<T>(keys, head, from[i], d);
        std::memmove(value_at<T>(values, head, to[i]), value_at<T>(values, head, from[i]),
                     cache.size * sizeof(T));
      }
    }
  });
}

void attention(Context& context, Tensor query, Tensor keys, Tensor values, Tensor page_table,
               Tensor query_lengths, Tensor kv_lengths, OptionalTensor tree_mask, float scale, Output out) {
  const CacheShape cache = expect_cache(keys, values);
  query.expect("query", DType::kFloat32, {kAny, kAny, kAny});
  const int64_t tokens = query.shape[0], heads = query.shape[1];
  expect_head_size(query.shape[2], cache);
  require(heads > 0 && heads % cache.kv_heads == 0, heads, " query heads cannot share ", cache.kv_heads,
          " KV heads");
  require(scale > 0 && std::isfinite(scale), "scale must be positive and finite, got ", scale);
  out.expect("out", DType::kFloat32, {tokens, heads, query.shape[2]});
  page_table.expect("page_table", DType::kInt32, {kAny, kAny});
  const int64_t sequences = page_table.shape[0];
  const int32_t* query_counts = query_lengths.expect_indices("query_lengths", sequences, 1, tokens + 1);
  const int32_t* key_counts =
      kv_lengths.expect_indices("kv_lengths", sequences, 1, page_table.shape[1] * kPageSize + 1);
  if (tree_mask) tree_mask->expect("tree_mask", DType::kInt32, {kAny, kAny});
  const int64_t causal_tokens = tokens - (tree_mask ? tree_mask->shape[0] : 0);
  require(causal_tokens >= 0, "tree_mask has more rows than there are tokens");

  const int64_t queries_per_block = std::max<int64_t>(1, kRowsPerTask / (heads / cache.kv_heads));
  std::vector<Block> blocks;
  int64_t token = 0;
  for (int64_t sequence = 0; sequence < sequences; token += query_counts[sequence++]) {
    const int64_t count = query_counts[sequence], length = key_counts[sequence];
    require(count <= length, "sequence ", sequence, " has ", count, " queries but only ", length, " keys");
    require(token + count <= tokens, "query_lengths sum to more than the ", tokens, " tokens");
    require(token >= causal_tokens || token + count <= causal_tokens, "tree_mask must cover whole sequences");
    if (token >= causal_tokens) expect_tree(*tree_mask, token - causal_tokens, count);
    const int32_t* pages = page_table.at<int32_t>(sequence);
    for (int64_t i = 0; i < ceil_div(length, kPageSize); ++i) {
      require(pages[i] >= 0 && pages[i] < keys.shape[1], "page_table[", sequence, ", ", i, "] is ", pages[i],
              ", outside a cache of ", keys.shape[1], " pages");
    }
    for (int64_t first = 0; first < count; first += queries_per_block) {
      blocks.push_back({pages, token, length - count, first, std::min(count, first + queries_per_block),
                        token - causal_tokens});
    }
  }
  require(token == tokens, "query_lengths sum to ", token, ", not to the ", tokens, " tokens");
  with_float_type("keys", keys, [&](auto zero) {
    Attention<decltype(zero)>(context, query, keys, values, tree_mask, scale, out).run(blocks);
  });
}

void pack_mask(Context&, Tensor mask, Output words) {
  mask.expect("mask", DType::kBool, {kAny, kAny});
  const int64_t rows = mask.shape[0], columns = mask.shape[1];
  words.expect("words", DType::kInt32, {rows, kAny});
  require(columns <= words.shape[1] * 32, columns, " columns do not fit ", words.shape[1], " words");
  for (int64_t row = 0; row < rows; ++row) {
    uint32_t* packed = words.at<uint32_t>(row);  // unsigned, as column 31 is the sign bit
    std::fill_n(packed, words.shape[1], 0);
    for (int64_t column = 0; column < columns; ++column) {
      packed[column / 32] |= uint32_t{mask.at<uint8_t>(row)[column] != 0} << column % 32;
    }
  }
}

}  // namespace ascend_llm
