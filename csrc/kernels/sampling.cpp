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

// The tokens still in the draw: those whose weight, in [0, 1], is at least a threshold. Cuts only raise
// the threshold, which they find by vectorised passes, so the vocabulary is neither sorted nor moved.
class Candidates {
 public:
  Candidates(const Arithmetic& math, const float* weights, float* spare, int64_t vocab_size, float least)
      : math_(math),
        weights_(weights),
        spare_(spare),
        size_(vocab_size),
        least_(least),
        mass_(mass_from(least)) {}

  const Mass& mass() const { return mass_; }

  // Keeps the fewest heaviest tokens whose measures reach the target, and those tied with the last.
  void keep_heaviest(double Mass::* measure, double target) {
    // Positive floats order as their bits do. The last token kept has bits in [low, high).
    constexpr uint32_t kFirstStride = 6 << 23;  // six octaves
    constexpr double kFewEnoughToSort = 512;
    uint32_t low = bit_cast<uint32_t>(least_), high = bit_cast<uint32_t>(1.f) + 1;
    Mass from_low = mass_, from_high{};
    while (high - low > 1 && from_low.count - from_high.count > kFewEnoughToSort) {
      const uint32_t middle =
          high - std::min((high - low) / 2, std::max(kFirstStride, bit_cast<uint32_t>(1.f) + 1 - high));
      const Mass from_middle = mass_from(bit_cast<float>(middle));
      const bool enough = from_middle.*measure >= target;
      (enough ? low : high) = middle;
      (enough ? from_low : from_high) = from_middle;
    }
    least_ = bit_cast<float>(low);
    if (high - low > 1) {
      float* end = spare_ + math_.collect(weights_, size_, least_, bit_cast<float>(high), spare_);
      std::sort(spare_, end, std::greater<>());
      double rest = target - from_high.*measure;
      for (const float* weight = spare_; weight < end; ++weight) {
        least_ = *weight;
        if ((rest -= Mass{least_, 1}.*measure) <= 0) break;
      }
    }
    mass_ = mass_from(least_);
  }

  int32_t draw(float uniform) const {
    double rest = uniform * mass_.sum;
    int64_t block = 0;
    double passed = 0;
    for (int64_t first = 0; first < size_ && passed <= rest; first += kBlock) {
      if (const Mass own = block_mass(first, least_); own.count > 0) {
        rest -= passed;
        block = first;
        passed = own.sum;
      }
    }
    int32_t token = 0;
    for (int64_t i = block; i < std::min(block + kBlock, size_) && rest >= 0; ++i) {
      if (weights_[i] < least_) continue;
      token = i;
      rest -= weights_[i];
    }
    return token;
  }

 private:
  static constexpr int64_t kBlock = 4096;

  Mass block_mass(int64_t first, float least) const {
    return math_.mass_from(weights_ + first, std::min(kBlock, size_ - first), least);
  }

  Mass mass_from(float least) const {
    Mass total{};
    for (int64_t first = 0; first < size_; first += kBlock) {
      const Mass own = block_mass(first, least);
      total = {total.sum + own.sum, total.count + own.count};
    }
    return total;
  }

  const Arithmetic& math_;
  const float* const weights_;
  float* const spare_;
  const int64_t size_;
  float least_;
  Mass mass_;
};

int32_t draw(const Arithmetic& math, const float* logits, int64_t vocab_size, float peak,
             const Settings& settings, float* weights, float* spare) {
  // The inverse of a subnormal is infinite, which would turn the peak's 0 into NaN.
  math.exp_and_sum(logits, peak, 1 / std::max(settings.temperature, FLT_MIN), vocab_size, weights);
  Candidates candidates(math, weights, spare, vocab_size, std::max(settings.min_p, FLT_MIN));
  if (settings.top_k >= 1 && settings.top_k < candidates.mass().count) {
    candidates.keep_heaviest(&Mass::count, settings.top_k);
  }
  if (settings.top_p < 1) {
    candidates.keep_heaviest(&Mass::sum, std::max<double>(settings.top_p * candidates.mass().sum, FLT_MIN));
  }
  return candidates.draw(settings.uniform);
}

void apply_mask(const int32_t* words, int64_t vocab_size, float* logits) {
  for (int64_t first = 0; first < vocab_size; first += 32) {
    const uint32_t word = words[first / 32], count = std::min<int64_t>(32, vocab_size - first);
    if (word == ~0u) continue;
    float* own = logits + first;
    for (uint32_t bit = 0; bit < count; ++bit) own[bit] = word >> bit & 1 ? own[bit] : -FLT_MAX;
  }
}

void expect_logits(const Tensor& logits) {
  logits.expect("logits", DType::kFloat32, {kAny, kAny});
  require(logits.shape[1] > 0, "logits must have a column");
}

}  // namespace

void sample(Context& context, Tensor logits, Tensor settings, Tensor penalty_rows, Tensor penalty_tokens,
            Tensor penalty_amounts, Tensor mask_rows, Tensor masks, Output tokens) {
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
  const int32_t* masked = mask_rows.expect_indices("mask_rows", kAny, 0, rows);
  const int32_t* masked_end = masked + mask_rows.shape[0];
  require(std::is_sorted(masked, masked_end), "mask_rows must ascend");
  masks.expect("masks", DType::kInt32, {mask_rows.shape[0], ceil_div(vocab_size, 32)});
  tokens.expect("tokens", DType::kInt32, {rows, 2});

  const int64_t threads = context.pool.threads();
  float* memory = context.scratch.reserve(2 * threads, vocab_size);
  context.pool.run(rows, [&](int64_t row, int thread) {
    float *weights = memory + 2 * thread * vocab_size, *spare = weights + vocab_size;
    int32_t* result = tokens.at<int32_t>(row);
    const float* values = logits.at(row);
    float peak = context.math.finite_max(values, vocab_size);
    result[0] = result[1] = std::isnan(peak) ? -1 : first_equal(values, vocab_size, peak);
    if (std::isnan(peak)) return;

    const auto [first, end] = std::equal_range(row_of, row_of + penalties, row);
    const auto [mask, no_mask] = std::equal_range(masked, masked_end, row);
    if (first != end || mask != no_mask) {
      std::copy_n(values, vocab_size, weights);
      for (int64_t i = first - row_of; i < end - row_of; ++i) {
        const float* amounts = penalty_amounts.at(i);
        float& logit = weights[token_of[i]];
        logit =
            std::clamp((logit > 0 ? logit / amounts[0] : logit * amounts[0]) - amounts[1], -FLT_MAX, FLT_MAX);
      }
      if (mask != no_mask) apply_mask(masks.at<int32_t>(mask - masked), vocab_size, weights);
      values = weights;
      peak = context.math.finite_max(values, vocab_size);
      result[0] = first_equal(values, vocab_size, peak);
    }
    const Settings own = read_settings(settings.at(row));
    if (own.temperature > 0) result[0] = draw(context.math, values, vocab_size, peak, own, weights, spare);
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
