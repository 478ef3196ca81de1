// A query's keys are cut into spans by their place in its own sequence. Within a span values are added in
// that order, and spans are merged in order. So the result has the same bits whatever slots the keys are in,
// whichever queries share a task, and whether one thread takes all the spans or several share them.
#include "kernels.h"
#include "sequences.h"

namespace ascend_llm {
namespace {

constexpr int64_t kRowsPerTask = 48;
constexpr int64_t kKeysPerPass = 64;  // their values stay in the L1 cache for all row tiles
constexpr int64_t kValueLead = 32;    // keys by which the fetching of values runs ahead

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
struct Block : Sequence {
  int64_t first, end;  // queries, counted from first_token

  // All its queries see this many keys. Each has its own tail after them.
  int64_t shared() const { return cached + (mask_row < 0 ? first + 1 : 0); }
  int64_t spans() const { return ceil_div(cached + end, kKeysPerSpan); }
};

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
    int64_t spans = 0, tail = 0;
    for (const Block& block : blocks) {
      rows_ = std::max(rows_, rows_of(block));
      spans = std::max(spans, block.spans());
      tail = std::max(tail, block.cached + block.end - block.shared());
    }
    tail_stride_ = round_up(tail, kPageSize) + kPageSize;
    const int64_t block_count = blocks.size(), heads = block_count * keys_.shape[0];
    const int64_t threads = context_.pool.threads();
    // A few long heads would leave threads idle, so those are shared out by spans.
    const bool by_spans = spans > 1 && threads > 1 && heads < 4 * threads;
    const int64_t part_floats = Part::floats(rows_, size_);
    const int64_t own_floats =
        rows_ * (size_ + kScoreStride + tail_stride_) + kKeysPerSpan + kValueLead + 2 * part_floats;
    float* memory =
        context_.scratch.reserve(1, threads * own_floats + by_spans * heads * spans * part_floats);
    const auto workspace = [&](int thread) {
      float *parts = memory + thread * own_floats, *queries = parts + 2 * part_floats;
      float *scores = queries + rows_ * size_, *tail_scores = scores + rows_ * kScoreStride;
      int32_t* slots = reinterpret_cast<int32_t*>(tail_scores + rows_ * tail_stride_);
      return Workspace{part_at(parts), part_at(parts + part_floats), queries, scores, tail_scores, slots};
    };
    const auto head_at = [&](int64_t index) {
      return Head{blocks[block_count - 1 - index % block_count], index / block_count};  // long ones first
    };
    const auto shared_part = [&](int64_t task) {
      return part_at(memory + threads * own_floats + task * part_floats);
    };

    if (by_spans) {
      context_.pool.run(heads * spans, [&](int64_t task, int thread) {
        const Head head = head_at(task / spans);
        if (task % spans >= head.block.spans()) return;
        prepare_queries(head, workspace(thread));
        attend_span(head, task % spans, workspace(thread), shared_part(task));
      });
    }
    context_.pool.run(heads, [&](int64_t index, int thread) {
      const Head head = head_at(index);
      const Workspace work = workspace(thread);
      if (!by_spans) prepare_queries(head, work);
      const Part whole = by_spans ? shared_part(index * spans) : work.whole;
      for (int64_t span = 0; span < head.block.spans(); ++span) {
        const Part part = by_spans ? shared_part(index * spans + span) : span ? work.part : whole;
        if (!by_spans) attend_span(head, span, work, part);
        if (span) whole.merge(part, rows_of(head.block), size_, scale_);
      }
      for (int64_t row = 0; row < rows_of(head.block); ++row) {
        float* out = in_step(out_, head, row);
        const float total = whole.totals[row];
        for (int64_t d = 0; d < query_.shape[2]; ++d) out[d] = whole.sums[row * size_ + d] / total;
      }
    });
  }

 private:
  // A row is one query head of one token; the heads that share a KV head are adjacent rows.
  struct Head {
    const Block& block;
    int64_t kv_head;
  };

  struct Workspace {
    Part whole, part;
    float* queries;      // [rows, size]
    float* scores;       // [rows, kScoreStride]
    float* tail_scores;  // [rows, tail_stride]
    int32_t* slots;      // [kKeysPerSpan + kValueLead]
  };

  int64_t rows_of(const Block& block) const { return (block.end - block.first) * group_; }

  Part part_at(float* memory) const { return Part::at(memory, rows_, size_); }

  float* in_step(const Tensor& tensor, const Head& head, int64_t row) const {
    return tensor.at(head.block.first_token + head.block.first + row / group_,
                     head.kv_head * group_ + row % group_);
  }

  void prepare_queries(const Head& head, const Workspace& work) const {
    for (int64_t row = 0; row < rows_of(head.block); ++row) {
      math_.prepare_row(in_step(query_, head, row), query_.shape[2], size_, work.queries + row * size_);
    }
  }

  void attend_span(const Head& head, int64_t span, const Workspace& work, const Part& part) const {
    const Block& block = head.block;
    const int64_t rows = rows_of(block), start = span * kKeysPerSpan, end = start + kKeysPerSpan;
    const int64_t shared = block.shared(), common = std::clamp(shared, start, end) - start;
    const int64_t tail_start = shared - shared % kPageSize;
    score_keys(head, start, start + common, work.queries, work.scores, kScoreStride);
    const bool has_tails = shared < std::min(end, block.cached + block.end);
    if (has_tails)
      score_keys(head, tail_start, block.cached + block.end, work.queries, work.tail_scores, tail_stride_);
    // Calls body(place in the cache) for those of a query's tail that fall into this span of its own text.
    const auto for_own_tail = [&](int64_t query, auto body) {
      int64_t own_place = shared;
      if (!has_tails) return;
      block.for_seen(tree_mask_, query, shared, [&](int64_t place) {
        if (own_place >= start && own_place < end) body(place);
        ++own_place;
      });
    };

    for (int64_t row = 0; row < rows; ++row) {
      float* scores = work.scores + row * kScoreStride;
      const float* tail_scores = work.tail_scores + row * tail_stride_;
      int64_t length = common;
      for_own_tail(block.first + row / group_,
                   [&](int64_t place) { scores[length++] = tail_scores[place - tail_start]; });
      part.peaks[row] = length ? context_.math.finite_max(scores, length) : 0;
      part.totals[row] = context_.math.exp_and_sum(scores, part.peaks[row], scale_, length, scores);
    }

    std::fill_n(part.sums, rows * size_, 0.f);
    const auto add_values = [&](int64_t row, int64_t row_count, int64_t column, const int32_t* slots,
                                int64_t count, int64_t lead) {
      math_.add_weighted({work.scores + row * kScoreStride + column, kScoreStride, row_count,
                          values_.at<T>(head.kv_head), slots, slots + lead, count, size_,
                          part.sums + row * size_});
    };
    for (int64_t i = 0; common && i < common + kValueLead; ++i) {
      work.slots[i] = block.slot(start + std::min(i, common - 1));
    }
    for (int64_t i = 0; i < common; i += kKeysPerPass) {
      add_values(0, rows, i, work.slots + i, std::min(kKeysPerPass, common - i), kValueLead);
    }
    for (int64_t query = block.first; query < block.end; ++query) {
      int64_t count = 0;
      for_own_tail(query, [&](int64_t place) { work.slots[count++] = block.slot(place); });
      if (count) add_values((query - block.first) * group_, group_, common, work.slots, count, 0);
    }
  }

  // Scores whole pages from the page border `start` on. What lies past a query's last key goes unused.
  void score_keys(const Head& head, int64_t start, int64_t end, const float* queries, float* scores,
                  int64_t stride) const {
    const int32_t* pages = head.block.pages + start / kPageSize;
    const int64_t count = ceil_div(end - start, kPageSize);
    PanelProduct<T> product{queries, size_, rows_of(head.block), size_, {}, 0, nullptr, stride,
                            nullptr, false};
    for (int64_t page = 0; page < count; page += kPanelsPerGroup) {
      product.panel_count = std::min(kPanelsPerGroup, count - page);
      for (int64_t p = 0; p < product.panel_count; ++p)
        product.panels[p] = keys_.at<T>(head.kv_head, pages[page + p]);
      // A sequence's pages mostly lie side by side. After the last keys come the first values.
      const int64_t next = page + kPanelsPerGroup;
      product.upcoming =
          next < count ? keys_.at<T>(head.kv_head, pages[next]) : values_.at<T>(head.kv_head, pages[0]);
      product.out = scores + page * kPageSize;
      math_.multiply(product);
    }
  }

  Context& context_;
  const Products<T>& math_;
  const Tensor &query_, &keys_, &values_;
  const OptionalTensor& tree_mask_;
  const float scale_;
  const Output& out_;
  const int64_t group_, size_;
  int64_t rows_ = 0, tail_stride_ = 0;  // the most of any block
};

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
  const int64_t queries_per_block = std::max<int64_t>(1, kRowsPerTask / (heads / cache.kv_heads));
  std::vector<Block> blocks;
  for (const Sequence& sequence :
       read_sequences(tokens, keys.shape[1], page_table, query_lengths, kv_lengths, tree_mask)) {
    for (int64_t first = 0; first < sequence.queries; first += queries_per_block)
      blocks.push_back({sequence, first, std::min(sequence.queries, first + queries_per_block)});
  }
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
