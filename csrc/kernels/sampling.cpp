#include <cfloat>
#include <cmath>
#include <functional>

#include "kernels.h"

namespace ascend_llm {
namespace {

struct Settings {
  float temperature, top_k, top_p, min_p, uniform;
};

Settings read_settings(const float* row) { return {row[0], row[1], row[2], row[3], row[4]}; }

int32_t first_equal(const float* values, int64_t count, float wanted) {
  constexpr int64_t kBlock = 64;  // a test without an early exit vectorises
  int64_t first = 0;
  for (; first + kBlock < count; first += kBlock) {
    int hits = 0;
    for (int64_t i = first; i < first + kBlock; ++i) hits += values[i] == wanted;
    if (hits) break;
  }
  return std::find(values + first, values + count - 1, wanted) - values;
}

// The tokens still in the draw, in vocabulary order, with weights in (0, 1].
class Candidates {
 public:
  Candidates(float* weights, int32_t* tokens, float* spare, int64_t vocab_size, float least_weight)
      : weights_(weights), tokens_(tokens), spare_(spare) {
    for (int64_t token = 0; token < vocab_size; ++token)
      keep_if_at_least(least_weight, weights[token], token);
  }

  int64_t size() const { return size_; }

  double total() const {
    double sums[4] = {};
    for (int64_t i = 0; i < size_; ++i) sums[i % 4] += weights_[i];
    return sums[0] + sums[1] + sums[2] + sums[3];
  }

  // Keeps the fewest heaviest tokens whose measures reach the target, and those tied with the last.
  // A histogram over the weights' leading bits finds that last one, so only its bucket is sorted.
  template <class Measure>
  void keep_heaviest(double target, Measure measure) {
    constexpr int kShift = 19, kBuckets = (0x3f800000 >> kShift) + 1;
    const auto bucket_of = [](float weight) {
      return std::min<uint32_t>(bit_cast<uint32_t>(weight) >> kShift, kBuckets - 1);
    };
    double histogram[kBuckets] = {};
    for (int64_t i = 0; i < size_; ++i) histogram[bucket_of(weights_[i])] += measure(weights_[i]);
    uint32_t bucket = kBuckets - 1;
    for (; bucket > 0 && histogram[bucket] < target; --bucket) target -= histogram[bucket];

    float* end =
        std::copy_if(weights_, weights_ + size_, spare_, [&](float w) { return bucket_of(w) == bucket; });
    std::sort(spare_, end, std::greater<>());
    float least = 0;
    for (const float* weight = spare_; weight < end; ++weight) {
      least = *weight;
      if ((target -= measure(least)) <= 0) break;
    }
    const int64_t count = size_;
    size_ = 0;
    for (int64_t i = 0; i < count; ++i) keep_if_at_least(least, weights_[i], tokens_[i]);
  }

  int32_t draw(float uniform) const {
    double rest = uniform * total();
    int64_t i = 0;
    while (i < size_ - 1 && (rest -= weights_[i]) >= 0) ++i;
    return tokens_[i];
  }

 private:
  void keep_if_at_least(float least, float weight, int32_t token) {
    weights_[size_] = weight;
    tokens_[size_] = token;
    size_ += weight >= least;
  }

  float* weights_;
  int32_t* tokens_;
  float* spare_;
  int64_t size_ = 0;
};

int32_t draw(const Arithmetic& math, const float* logits, int64_t vocab_size, float peak,
             const Settings& settings, float* weights, int32_t* tokens, float* spare) {
  // The inverse of a subnormal is infinite, which would turn the peak's 0 into NaN.
  math.exp_and_sum(logits, peak, 1 / std::max(settings.temperature, FLT_MIN), vocab_size, weights);
  Candidates candidates(weights, tokens, spare, vocab_size, std::max(settings.min_p, FLT_MIN));
  if (settings.top_k >= 1 && settings.top_k < candidates.size()) {
    candidates.keep_heaviest(settings.top_k, [](float) { return 1.0; });
  }
  if (settings.top_p < 1) {
    candidates.keep_heaviest(settings.top_p * candidates.total(),
                             [](float weight) { return double{weight}; });
  }
  return candidates.draw(settings.uniform);
}

void expect_logits(const Tensor& logits) {
  logits.expect("logits", DType::kFloat32, {kAny, kAny});
  require(logits.shape[1] > 0, "logits must have a column");
}

}  // namespace

void sample(Context& context, Tensor logits, Tensor settings, Tensor penalty_rows, Tensor penalty_tokens,
            Tensor penalty_amounts, Output tokens) {
  expect_logits(logits);
  const int64_t rows = logits.shape[0], vocab_size = logits.shape[1];
  settings.expect("settings", DType::kFloat32, {rows, sizeof(Settings) / sizeof(float)});
  for (int64_t row = 0; row < rows; ++row) {
    const float* values = settings.at(row);
    require(std::all_of(values, values + settings.shape[1], [](float v) { return v >= 0 && v <= FLT_MAX; }),
            "settings must be finite and not negative");
    require(read_settings(values).min_p <= 1, "a min_p above 1 would leave no token");
  }
  const int32_t* row_of = penalty_rows.expect_indices("penalty_rows", kAny, 0, rows);
  const int64_t penalties = penalty_rows.shape[0];
  require(std::is_sorted(row_of, row_of + penalties), "penalty_rows must ascend");
  const int32_t* token_of = penalty_tokens.expect_indices("penalty_tokens", penalties, 0, vocab_size);
  penalty_amounts.expect("penalty_amounts", DType::kFloat32, {penalties, 2});
  for (int64_t i = 0; i < penalties; ++i) {
    const float* amounts = penalty_amounts.at(i);
    require(amounts[0] > 0 && std::isfinite(amounts[0]) && std::isfinite(amounts[1]),
            "penalty_amounts must be finite, and the factor positive");
  }
  tokens.expect("tokens", DType::kInt32, {rows, 2});

  const int64_t threads = context.pool.threads();
  float* memory = context.scratch.reserve(3 * threads, vocab_size);
  context.pool.run(rows, [&](int64_t row, int thread) {
    float *weights = memory + 2 * thread * vocab_size, *spare = weights + vocab_size;
    int32_t* candidates = reinterpret_cast<int32_t*>(memory + (2 * threads + thread) * vocab_size);
    int32_t* result = tokens.at<int32_t>(row);
    const float* values = logits.at(row);
    float peak = context.math.finite_max(values, vocab_size);
    result[0] = result[1] = std::isnan(peak) ? -1 : first_equal(values, vocab_size, peak);
    if (std::isnan(peak)) return;

    const auto [first, end] = std::equal_range(row_of, row_of + penalties, row);
    if (first != end) {
      std::copy_n(values, vocab_size, weights);
      for (int64_t i = first - row_of; i < end - row_of; ++i) {
        const float* amounts = penalty_amounts.at(i);
        float& logit = weights[token_of[i]];
        logit =
            std::clamp((logit > 0 ? logit / amounts[0] : logit * amounts[0]) - amounts[1], -FLT_MAX, FLT_MAX);
      }
      values = weights;
      peak = context.math.finite_max(values, vocab_size);
      result[0] = first_equal(values, vocab_size, peak);
    }
    const Settings own = read_settings(settings.at(row));
    if (own.temperature > 0)
      result[0] = draw(context.math, values, vocab_size, peak, own, weights, candidates, spare);
  });
}

void score(Context& context, Tensor logits, Tensor tokens, Output logprobs, Output ids) {
  expect_logits(logits);
  const int64_t rows = logits.shape[0], vocab_size = logits.shape[1];
  const int32_t* token_of = tokens.expect_indices("tokens", rows, 0, vocab_size);
  logprobs.expect("logprobs", DType::kFloat32, {rows, kAny});
  const int64_t top_count = logprobs.shape[1] - 1;
  require(top_count >= 0 && top_count <= vocab_size, "cannot list ", top_count, " of ", vocab_size,
          " tokens");
  ids.expect("ids", DType::kInt32, {rows, top_count + 1});

  float* memory = context.scratch.reserve(context.pool.threads(), vocab_size);
  context.pool.run(rows, [&](int64_t row, int thread) {
    const float* values = logits.at(row);
    float* out = logprobs.at(row);
    int32_t *rank = ids.at<int32_t>(row), *top = rank + 1;
    const float peak = context.math.finite_max(values, vocab_size);
    if (std::isnan(peak)) {
      std::fill_n(out, top_count + 1, peak);
      std::fill_n(rank, top_count + 1, 0);
      return;
    }
    const float log_total =
        std::log(context.math.exp_and_sum(values, peak, 1, vocab_size, memory + thread * vocab_size));
    const float own = values[token_of[row]];
    // Equal logits rank by token id, as in the list.
    *rank =
        1 + std::count_if(values, values + token_of[row], [&](float value) { return value >= own; }) +
        std::count_if(values + token_of[row], values + vocab_size, [&](float value) { return value > own; });
    out[0] = own - peak - log_total;
    if (!top_count) return;

    const auto likelier = [&](int32_t a, int32_t b) {
      return values[a] > values[b] || (values[a] == values[b] && a < b);
    };
    for (int32_t token = 0; token < top_count; ++token) top[token] = token;
    std::make_heap(top, top + top_count, likelier);  // the least likely is in front
    for (int32_t token = top_count; token < vocab_size; ++token) {
      if (values[token] <= values[top[0]]) continue;
      std::pop_heap(top, top + top_count, likelier);
      top[top_count - 1] = token;
      std::push_heap(top, top + top_count, likelier);
    }
    std::sort_heap(top, top + top_count, likelier);
    for (int64_t i = 0; i < top_count; ++i) out[i + 1] = values[top[i]] - peak - log_total;
  });
}

}  // namespace ascend_llm
