// Attention in which all heads share a token's keys, so one token's heads fill the rows of a product. Prompts
// take the same way as decoding: each token lists the keys of its own text, and merges spans of them in
// order.
#include "kernels.h"
#include "sequences.h"

namespace ascend_llm {
namespace {

constexpr int64_t kKeysPerPass = 32;  // their latents stay in the L1 cache for all row tiles
constexpr int64_t kKeyLead = 4;       // keys by which fetching runs ahead

void expect_row_cache(const char* name, const Tensor& cache, DType dtype, int64_t pages, int64_t size) {
  require(size > 0, name, " must hold some numbers for each token");
  cache.expect_contiguous(name, dtype, {pages, kPageSize, round_up(size, kPanelWidth)});
}

struct Query {
  const Sequence* sequence;
  int64_t index;  // in its sequence
};

std::vector<Query> queries_of(const std::vector<Sequence>& sequences) {
  std::vector<Query> queries;
  for (const Sequence& sequence : sequences) {
    for (int64_t index = 0; index < sequence.queries; ++index) queries.push_back({&sequence, index});
  }
  return queries;
}

int64_t longest_of(const std::vector<Sequence>& sequences) {
  int64_t longest = 1;
  for (const Sequence& sequence : sequences) longest = std::max(longest, sequence.cached + sequence.queries);
  return longest;
}

// Writes the slot of each position of a query's own text, and returns how many they are.
int64_t list_slots(const Query& query, const OptionalTensor& tree_mask, int32_t* slots) {
  int64_t count = 0;
  query.sequence->for_seen(tree_mask, query.index, 0,
                           [&](int64_t place) { slots[count++] = query.sequence->slot(place); });
  return count;
}

int64_t text_length(const Query& query, const OptionalTensor& tree_mask) {
  int64_t length = query.sequence->cached;
  query.sequence->for_seen(tree_mask, query.index, length, [&](int64_t) { ++length; });
  return length;
}

// scores[heads, kScoreStride] = queries * transpose(keys), for up to a span of keys. A key is the rows of
// `caches`, end to end. They lie anywhere, so they are gathered into `panels` first.
template <class T>
void score_keys(const Products<T>& math, const float* queries, int64_t heads, int64_t depth,
                std::initializer_list<const Tensor*> caches, const int32_t* slots, int64_t count, T* panels,
                float* scores) {
  constexpr int64_t kRun = kInterleaved<T>;
  for (int64_t first = 0; first < count; first += kGroupWidth) {
    const int64_t keys = std::min(kGroupWidth, count - first);
    for (int64_t key = 0; key < round_up(keys, kPanelWidth); ++key) {
      T* to = panels + key / kPanelWidth * depth * kPanelWidth + key % kPanelWidth * kRun;
      for (const Tensor* cache : caches) {
        const int64_t size = cache->shape[2];
        const auto row = [&](int64_t index) {
          return cache->at<T>() + slots[std::min(index, count - 1)] * size;
        };
        const T *from = row(first + key), *upcoming = row(first + key + kKeyLead);
        for (int64_t d = 0; d < size; d += 64 / sizeof(T)) __builtin_prefetch(upcoming + d);
        for (int64_t d = 0; d < size; d += kRun)
          std::memcpy(to + d * kPanelWidth, from + d, kRun * sizeof(T));
        to += size * kPanelWidth;
      }
    }
    PanelProduct<T> product{
        queries,        depth + kPanelWidth, heads,  depth, {}, ceil_div(keys, kPanelWidth),
        scores + first, kScoreStride,        panels, false};
    for (int64_t p = 0; p < product.panel_count; ++p) product.panels[p] = panels + p * depth * kPanelWidth;
    math.multiply(product);
  }
}

// Working memory for a group of tokens, which is large enough to give all threads spans of keys.
struct Group {
  Group(Context& context, int64_t tokens, int64_t heads, int64_t depth, int64_t longest, int64_t spans,
        int64_t span_floats)
      : size(std::min(tokens, ceil_div(8 * context.pool.threads(), spans))),
        spans(spans),
        counts(size),
        span_floats_(span_floats),
        slot_floats_(round_up(2 * longest, 16)),
        query_floats_(heads * (depth + kPanelWidth)),
        token_floats_(slot_floats_ + query_floats_ + spans * span_floats),
        panel_floats_(depth * kGroupWidth),
        thread_floats_(panel_floats_ + heads * kScoreStride),
        memory_(context.scratch.reserve(1, size * token_floats_ + context.pool.threads() * thread_floats_)) {}

  int32_t* slots(int64_t member) const {
    return reinterpret_cast<int32_t*>(memory_ + member * token_floats_);
  }
  float* queries(int64_t member) const { return memory_ + member * token_floats_ + slot_floats_; }
  float* result(int64_t member, int64_t span) const {
    return queries(member) + query_floats_ + span * span_floats_;
  }
  float* panels(int thread) const { return memory_ + size * token_floats_ + thread * thread_floats_; }
  float* scores(int thread) const { return panels(thread) + panel_floats_; }

  // Calls prepare(member, token, thread), which returns the number of its keys; then attend(member, token,
  // span, its keys, thread) for each span of them; and then finish(member, token).
  template <class Prepare, class Attend, class Finish>
  void run(ThreadPool& pool, int64_t tokens, Prepare prepare, Attend attend, Finish finish) {
    for (int64_t first = 0; first < tokens; first += size) {
      const int64_t members = std::min(size, tokens - first);
      pool.run(members,
               [&](int64_t member, int thread) { counts[member] = prepare(member, first + member, thread); });
      pool.run(members * spans, [&](int64_t task, int thread) {
        const int64_t member = task / spans, span = task % spans;
        const int64_t keys = std::min(kKeysPerSpan, counts[member] - span * kKeysPerSpan);
        if (keys > 0) attend(member, first + member, span, keys, thread);
      });
      pool.run(members, [&](int64_t member, int) { finish(member, first + member); });
    }
  }

  const int64_t size, spans;
  std::vector<int64_t> counts;

 private:
  const int64_t span_floats_, slot_floats_, query_floats_, token_floats_, panel_floats_, thread_floats_;
  float* const memory_;
};

// Larger for a higher score and, among equal scores, for an earlier position.
uint64_t rank_of(float score, int64_t position) {
  const uint32_t bits = bit_cast<uint32_t>(score + 0.f);
  return uint64_t{bits >> 31 ? ~bits : bits | 0x80000000u} << 32 | (UINT32_MAX - position);
}

}  // namespace

void write_rows(Context&, Tensor x, Tensor slots, Output cache) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  expect_row_cache("cache", cache, cache.dtype, kAny, x.shape[1]);
  const int32_t* slot_of = slots.expect_indices("slots", x.shape[0], 0, cache.shape[0] * kPageSize);
  with_float_type("cache", cache, [&](auto zero) {
    for (int64_t token = 0; token < x.shape[0]; ++token) {
      auto* stored = cache.at<decltype(zero)>() + slot_of[token] * cache.shape[2];
      for (int64_t d = 0; d < x.shape[1]; ++d) narrow(x.at(token)[d], stored[d]);
    }
  });
}

void select_keys(Context& context, Tensor query, Tensor weights, Tensor cache, Tensor page_table,
                 Tensor query_lengths, Tensor kv_lengths, OptionalTensor tree_mask, Output selected) {
  query.expect("query", DType::kFloat32, {kAny, kAny, kAny});
  const int64_t tokens = query.shape[0], heads = query.shape[1];
  weights.expect("weights", DType::kFloat32, {tokens, heads});
  expect_row_cache("cache", cache, cache.dtype, kAny, query.shape[2]);
  selected.expect("selected", DType::kInt32, {tokens, kAny});
  const int64_t most = selected.shape[1], depth = cache.shape[2];
  require(most > 0, "selected must have a column");
  const auto sequences =
      read_sequences(tokens, cache.shape[0], page_table, query_lengths, kv_lengths, tree_mask);
  const std::vector<Query> queries = queries_of(sequences);
  const int64_t longest = longest_of(sequences);
  with_float_type("cache", cache, [&](auto zero) {
    using T = decltype(zero);
    const Products<T>& math = products(context.math, zero);
    Group group(context, tokens, heads, depth, longest, ceil_div(longest, kKeysPerSpan), kKeysPerSpan);
    const auto prepare = [&](int64_t member, int64_t token, int) -> int64_t {
      const int64_t length = text_length(queries[token], tree_mask);
      for (int64_t i = 0; i < most; ++i) selected.at<int32_t>(token)[i] = i < length ? i : -1;
      if (length <= most) return 0;
      for (int64_t head = 0; head < heads; ++head)
        math.prepare_row(query.at(token, head), query.shape[2], depth,
                         group.queries(member) + head * (depth + kPanelWidth));
      return list_slots(queries[token], tree_mask, group.slots(member));
    };
    const auto attend = [&](int64_t member, int64_t token, int64_t span, int64_t keys, int thread) {
      float *scores = group.scores(thread), *totals = group.result(member, span);
      score_keys(math, group.queries(member), heads, depth, {&cache},
                 group.slots(member) + span * kKeysPerSpan, keys, reinterpret_cast<T*>(group.panels(thread)),
                 scores);
      std::fill_n(totals, keys, 0.f);
      for (int64_t head = 0; head < heads; ++head, scores += kScoreStride) {
        const float weight = weights.at(token)[head];
        for (int64_t i = 0; i < keys; ++i) totals[i] += weight * (scores[i] < 0 ? 0 : scores[i]);
      }
    };
    const auto finish = [&](int64_t member, int64_t token) {
      const int64_t count = group.counts[member];
      if (!count) return;
      const float* totals = group.result(member, 0);
      uint64_t* ranks = reinterpret_cast<uint64_t*>(group.slots(member));  // which have served
      for (int64_t position = 0; position < count; ++position)
        ranks[position] = rank_of(totals[position], position);
      std::nth_element(ranks, ranks + count - most, ranks + count);
      const uint64_t least = ranks[count - most];
      int32_t* out = selected.at<int32_t>(token);
      for (int64_t position = 0; position < count; ++position) {
        if (rank_of(totals[position], position) >= least) *out++ = position;
      }
    };
    group.run(context.pool, tokens, prepare, attend, finish);
  });
}

void latent_attention(Context& context, Tensor query, Tensor rotary_query, Tensor latents, Tensor rotary_keys,
                      Tensor page_table, Tensor query_lengths, Tensor kv_lengths, OptionalTensor tree_mask,
                      OptionalTensor selected, float scale, Output out) {
  query.expect("query", DType::kFloat32, {kAny, kAny, kAny});
  const int64_t tokens = query.shape[0], heads = query.shape[1];
  rotary_query.expect("rotary_query", DType::kFloat32, {tokens, heads, kAny});
  expect_row_cache("latents", latents, latents.dtype, kAny, query.shape[2]);
  expect_row_cache("rotary_keys", rotary_keys, latents.dtype, latents.shape[0], rotary_query.shape[2]);
  require(scale > 0 && std::isfinite(scale), "scale must be positive and finite, got ", scale);
  out.expect("out", DType::kFloat32, {tokens, heads, query.shape[2]});
  const auto sequences =
      read_sequences(tokens, latents.shape[0], page_table, query_lengths, kv_lengths, tree_mask);
  const std::vector<Query> queries = queries_of(sequences);
  if (selected) selected->expect("selected", DType::kInt32, {tokens, kAny});
  for (int64_t token = 0; selected && token < tokens; ++token) {
    const int32_t *first = selected->at<int32_t>(token), *end = first + selected->shape[1];
    const int64_t length = text_length(queries[token], tree_mask);
    require(first < end && *first >= 0 && *std::max_element(first, end) < length, "row ", token,
            " of selected must have positions below ", length);
  }
  const int64_t size = latents.shape[2], depth = size + rotary_keys.shape[2];
  const int64_t longest = longest_of(sequences),
                most = selected ? std::min(longest, selected->shape[1]) : longest;
  with_float_type("latents", latents, [&](auto zero) {
    using T = decltype(zero);
    const Products<T>& math = products(context.math, zero);
    Group group(context, tokens, heads, depth, longest, ceil_div(std::max<int64_t>(most, 1), kKeysPerSpan),
                Part::floats(heads, size));
    const auto part_of = [&](int64_t member, int64_t span) {
      return Part::at(group.result(member, span), heads, size);
    };
    const auto prepare = [&](int64_t member, int64_t token, int thread) {
      float* joined = group.panels(thread);
      std::fill_n(joined, depth, 0.f);
      for (int64_t head = 0; head < heads; ++head) {
        std::copy_n(query.at(token, head), query.shape[2], joined);
        std::copy_n(rotary_query.at(token, head), rotary_query.shape[2], joined + size);
        math.prepare_row(joined, depth, depth, group.queries(member) + head * (depth + kPanelWidth));
      }
      int32_t *slots = group.slots(member), *all = slots + longest;
      if (!selected) return list_slots(queries[token], tree_mask, slots);
      list_slots(queries[token], tree_mask, all);
      const int32_t* positions = selected->at<int32_t>(token);
      int64_t count = 0;
      for (; count < most && positions[count] >= 0; ++count) slots[count] = all[positions[count]];
      return count;
    };
    const auto attend = [&](int64_t member, int64_t, int64_t span, int64_t keys, int thread) {
      const int32_t* slots = group.slots(member) + span * kKeysPerSpan;
      const Part part = part_of(member, span);
      float* scores = group.scores(thread);
      score_keys(math, group.queries(member), heads, depth, {&latents, &rotary_keys}, slots, keys,
                 reinterpret_cast<T*>(group.panels(thread)), scores);
      for (int64_t head = 0; head < heads; ++head) {
        float* own = scores + head * kScoreStride;
        part.peaks[head] = context.math.finite_max(own, keys);
        part.totals[head] = context.math.exp_and_sum(own, part.peaks[head], scale, keys, own);
      }
      std::fill_n(part.sums, heads * size, 0.f);
      for (int64_t i = 0; i < keys; i += kKeysPerPass) {
        math.add_weighted({scores + i, kScoreStride, heads, latents.at<T>(), slots + i, slots + i,
                           std::min(kKeysPerPass, keys - i), size, part.sums});
      }
    };
    const auto finish = [&](int64_t member, int64_t token) {
      const Part whole = part_of(member, 0);
      for (int64_t span = 1; span * kKeysPerSpan < group.counts[member]; ++span)
        whole.merge(part_of(member, span), heads, size, scale);
      for (int64_t head = 0; head < heads; ++head) {
        float* to = out.at(token, head);
        const float total = whole.totals[head];
        for (int64_t d = 0; d < query.shape[2]; ++d) to[d] = whole.sums[head * size + d] / total;
      }
    };
    group.run(context.pool, tokens, prepare, attend, finish);
  });
}

}  // namespace ascend_llm
