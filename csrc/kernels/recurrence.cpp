// Gated delta layers. A state takes its tokens one at a time, always through the same two functions. So it
// has the same bits however a text is cut into steps, and whether a token came as a draft or not.
#include <cmath>
#include <vector>

#include "kernels.h"

namespace ascend_llm {
namespace {

constexpr int64_t kChannelsPerTask = 256;

struct Run {
  int32_t source, target, first_token, tokens, drafts;

  int64_t last_kept() const { return first_token + tokens - 1; }
  int64_t end() const { return first_token + tokens + drafts; }
};

struct Commit {
  int32_t source, target, count;
  const int32_t* rows;
};

void expect_slots(const char* name, int64_t index, int32_t source, int32_t target, int64_t slots) {
  require(source >= 0 && source < slots && target >= 0 && target < slots, name, "[", index,
          "] names a slot outside the ", slots, " states");
}

// A step's runs, with each token's parent and log row.
struct Runs : std::vector<Run> {
  const int32_t *parents, *log_rows;

  Runs(const Tensor& runs, const Tensor& parents_of, const Tensor& log_rows_of, int64_t tokens, int64_t slots,
       int64_t log_size) {
    runs.expect("runs", DType::kInt32, {kAny, 5});
    parents = parents_of.expect_indices("parents", tokens, -runs.shape[0], tokens);
    log_rows = log_rows_of.expect_indices("log_rows", tokens, 0, log_size);
    int64_t next = 0;
    for (int64_t index = 0; index < runs.shape[0]; ++index) {
      const int32_t* row = runs.at<int32_t>(index);
      const Run run{row[0], row[1], row[2], row[3], row[4]};
      expect_slots("runs", index, run.source, run.target, slots);
      require(run.first_token == next && run.tokens > 0 && run.drafts >= 0 &&
                  int64_t{run.tokens} + run.drafts <= tokens - next,
              "runs[", index, "] must take the next of the ", tokens, " tokens, from ", next);
      for (; next < run.end(); ++next) {
        const int64_t least = next > run.last_kept() ? run.last_kept() : INT32_MIN;
        require(parents[next] >= least && parents[next] < next, "parents[", next, "] is ", parents[next],
                ", which token ", next, " cannot follow");
      }
      push_back(run);
    }
    require(next == tokens, "runs hold ", next, " of the ", tokens, " tokens");
  }
};

std::vector<Commit> read_commits(const Tensor& commits, int64_t slots, int64_t log_size) {
  commits.expect("commits", DType::kInt32, {kAny, kAny});
  require(commits.shape[1] > 3, "commits must have room for a log row");
  std::vector<Commit> read;
  for (int64_t index = 0; index < commits.shape[0]; ++index) {
    const int32_t* row = commits.at<int32_t>(index);
    const Commit commit{row[0], row[1], row[2], row + 3};
    expect_slots("commits", index, commit.source, commit.target, slots);
    require(commit.count >= 0 && commit.count <= commits.shape[1] - 3, "commits[", index, "] cannot hold ",
            commit.count, " rows");
    for (int64_t i = 0; i < commit.count; ++i) {
      require(commit.rows[i] >= 0 && commit.rows[i] < log_size, "commits[", index,
              "] names a row outside the log of ", log_size);
    }
    read.push_back(commit);
  }
  return read;
}

// The states of one layer, and its log of drafts. A task is one strip of one value head.
class States {
 public:
  States(const Tensor& states, const Tensor& keys, const Tensor& updates, const Tensor& decays)
      : states_(states), keys_(keys), updates_(updates), decays_(decays) {
    keys.expect("logged_keys", DType::kFloat32, {kAny, kAny, kAny});
    decays.expect("logged_decays", DType::kFloat32, {keys.shape[0], kAny});
    states.expect_contiguous("states", DType::kFloat32, {kAny, kAny, keys.shape[2], kStripWidth});
    require(key_heads() > 0 && heads() > 0 && heads() % key_heads() == 0, heads(),
            " value heads cannot share ", key_heads(), " key heads");
    require(tasks() > 0 && tasks() % heads() == 0, "states must have equally many strips for each head");
    updates.expect("logged_updates", DType::kFloat32, {keys.shape[0], tasks(), kStripWidth});
  }

  int64_t tasks() const { return states_.shape[1]; }
  int64_t heads() const { return decays_.shape[1]; }
  int64_t key_heads() const { return keys_.shape[1]; }
  int64_t key_size() const { return keys_.shape[2]; }
  int64_t strips() const { return tasks() / heads(); }
  int64_t head_of(int64_t task) const { return task / strips(); }
  int64_t key_head_of(int64_t task) const { return head_of(task) / (heads() / key_heads()); }
  float* strip(int64_t slot, int64_t task) const { return states_.at(slot, task); }

  void replay(const Arithmetic& math, int64_t row, int64_t task, const float* from, float* to) const {
    const DeltaToken token{keys_.at(row, key_head_of(task)), key_size(), *decays_.at(row, head_of(task))};
    float unused[kStripWidth];
    math.delta_write(from, token, updates_.at(row, task), token.key, to, unused);
  }

  void log_update(int64_t row, int64_t task, const float* update) const {
    std::copy_n(update, kStripWidth, updates_.at(row, task));
  }

 private:
  const Tensor &states_, &keys_, &updates_, &decays_;
};

}  // namespace

void convolve(Context& context, Tensor x, Tensor weight, Tensor runs, Tensor parents, Tensor log_rows,
              Output windows, Output logged_inputs, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = x.shape[0], channels = x.shape[1];
  weight.expect("weight", DType::kFloat32, {channels, kAny});
  const int64_t width = weight.shape[1], past = width - 1;
  require(width >= 1 && width <= kMaxConvolutionWidth, "the convolution's width must be from 1 to ",
          kMaxConvolutionWidth, ", got ", width);
  windows.expect("windows", DType::kFloat32, {kAny, past, channels});
  logged_inputs.expect("logged_inputs", DType::kFloat32, {kAny, channels});
  out.expect("out", DType::kFloat32, {tokens, channels});
  const Runs step(runs, parents, log_rows, tokens, windows.shape[0], logged_inputs.shape[0]);

  const int64_t own_floats = (width + step.size() * past) * kChannelsPerTask;
  float* memory = context.scratch.reserve(context.pool.threads(), own_floats);
  context.pool.run(ceil_div(channels, kChannelsPerTask), [&](int64_t task, int thread) {
    const int64_t first = task * kChannelsPerTask, count = std::min(kChannelsPerTask, channels - first);
    float *weights = memory + thread * own_floats, *old_windows = weights + width * count;
    for (int64_t channel = 0; channel < count; ++channel) {
      for (int64_t tap = 0; tap < width; ++tap)
        weights[tap * count + channel] = weight.at(first + channel)[tap];
    }
    // A run may write the window that it reads.
    for (size_t row = 0; row < step.size() * past; ++row) {
      std::copy_n(windows.at(step[row / past].source, row % past) + first, count, old_windows + row * count);
    }
    const float* rows[kMaxConvolutionWidth];  // the oldest first
    const auto find_rows = [&](int64_t token) {
      int64_t tap = past;
      for (; tap >= 0 && token >= 0; token = step.parents[token]) rows[tap--] = x.at(token) + first;
      for (int64_t row = -token * past; tap >= 0;) rows[tap--] = old_windows + --row * count;
    };
    for (const Run& run : step) {
      for (int64_t token = run.first_token; token < run.end(); ++token) {
        find_rows(token);
        context.math.convolve(rows, weights, width, count, out.at(token) + first);
        for (int64_t row = 0; token == run.last_kept() && row < past; ++row) {
          std::copy_n(rows[row + 1], count, windows.at(run.target, row) + first);
        }
        if (token > run.last_kept())
          std::copy_n(rows[past], count, logged_inputs.at(step.log_rows[token]) + first);
      }
    }
  });
}

void delta_gates(Context& context, Tensor b, Tensor a, Tensor a_log, Tensor dt_bias, Output beta,
                 Output log_decay) {
  b.expect("b", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = b.shape[0], heads = b.shape[1];
  a.expect("a", DType::kFloat32, {tokens, heads});
  a_log.expect("a_log", DType::kFloat32, {heads});
  dt_bias.expect("dt_bias", DType::kFloat32, {heads});
  beta.expect("beta", DType::kFloat32, {tokens, heads});
  log_decay.expect("log_decay", DType::kFloat32, {tokens, heads});
  context.for_rows(tokens, 16 * heads, [&](int64_t token) {
    for (int64_t head = 0; head < heads; ++head) {
      const float time = a.at(token)[head] + dt_bias.at()[head];
      const float softplus = time > 20 ? time : std::log1p(std::exp(time));
      beta.at(token)[head] = 1 / (1 + std::exp(-b.at(token)[head]));
      log_decay.at(token)[head] = -std::exp(a_log.at()[head]) * softplus;
    }
  });
}

void delta_rule(Context& context, Tensor query, Tensor key, Tensor value, Tensor beta, Tensor log_decay,
                Tensor runs, Tensor parents, Tensor log_rows, Output states, Output logged_keys,
                Output logged_updates, Output logged_decays, Output out, std::optional<Output> updates) {
  const States layer(states, logged_keys, logged_updates, logged_decays);
  const int64_t heads = layer.heads(), key_size = layer.key_size();
  value.expect("value", DType::kFloat32, {kAny, heads, kAny});
  const int64_t tokens = value.shape[0], value_size = value.shape[2];
  require(ceil_div(value_size, kStripWidth) == layer.strips(), "values of size ", value_size, " do not fit ",
          layer.strips(), " strips");
  query.expect("query", DType::kFloat32, {tokens, layer.key_heads(), key_size});
  key.expect("key", DType::kFloat32, {tokens, layer.key_heads(), key_size});
  beta.expect("beta", DType::kFloat32, {tokens, heads});
  log_decay.expect("log_decay", DType::kFloat32, {tokens, heads});
  out.expect("out", DType::kFloat32, {tokens, heads, value_size});
  if (updates) updates->expect("updates", DType::kFloat32, {tokens, heads, value_size});
  const Runs step(runs, parents, log_rows, tokens, states.shape[0], logged_keys.shape[0]);

  const auto decay_of = [&](int64_t token, int64_t head) {
    const float exponent = log_decay.at(token)[head];
    return exponent < -80 ? 0 : std::exp(exponent);
  };
  int64_t most_drafts = 0;
  for (const Run& run : step) {
    most_drafts = std::max<int64_t>(most_drafts, run.drafts);
    for (int64_t token = run.last_kept() + 1; token < run.end(); ++token) {
      const int64_t row = step.log_rows[token];
      for (int64_t head = 0; head < heads; ++head) logged_decays.at(row)[head] = decay_of(token, head);
      for (int64_t head = 0; head < layer.key_heads(); ++head) {
        std::copy_n(key.at(token, head), key_size, logged_keys.at(row, head));
      }
    }
  }

  const Arithmetic& math = context.math;
  const float scale = 1 / std::sqrt(static_cast<float>(key_size));
  const int64_t strip_floats = key_size * kStripWidth, own_floats = strip_floats + round_up(most_drafts, 16);
  float* memory = context.scratch.reserve(context.pool.threads(), own_floats);
  context.pool.run(layer.tasks(), [&](int64_t task, int thread) {
    const int64_t head = layer.head_of(task), key_head = layer.key_head_of(task);
    const int64_t column = task % layer.strips() * kStripWidth;
    const int64_t width = std::min(kStripWidth, value_size - column);
    float values[kStripWidth] = {}, update[kStripWidth], read[kStripWidth];
    const auto take = [&](int64_t token, const float* from, float* to) {
      // The rows of a long step lie too far apart for the CPU to foresee.
      const int64_t next = std::min(token + 1, tokens - 1);
      for (int64_t i = 0; i < key_size; i += 16) {
        __builtin_prefetch(key.at(next, key_head) + i);
        __builtin_prefetch(query.at(next, key_head) + i);
      }
      for (int64_t i = 0; i < width; i += 16) {
        __builtin_prefetch(value.at(next, head) + column + i);
        __builtin_prefetch(out.at(next, head) + column + i);
      }
      const DeltaToken own{key.at(token, key_head), key_size, decay_of(token, head)};
      std::copy_n(value.at(token, head) + column, width, values);
      math.delta_update(from, own, values, beta.at(token)[head], update);
      math.delta_write(from, own, update, query.at(token, key_head), to, read);
      for (int64_t i = 0; i < width; ++i) out.at(token, head)[column + i] = read[i] * scale;
      if (updates) std::copy_n(update, width, updates->at(token, head) + column);
    };

    // Drafts work on one copy of a strip, which is rebuilt from the log wherever the tree branches.
    float* branch = memory + thread * own_floats;
    int32_t* path = reinterpret_cast<int32_t*>(branch + strip_floats);
    for (const Run& run : step) {
      float* kept = layer.strip(run.target, task);
      for (int64_t token = run.first_token; token <= run.last_kept(); ++token) {
        take(token, token == run.first_token ? layer.strip(run.source, task) : kept, kept);
      }
      for (int64_t token = run.last_kept() + 1; token < run.end(); ++token) {
        const float* from = branch;
        if (const int32_t parent = step.parents[token]; parent != token - 1 || parent == run.last_kept()) {
          int64_t depth = 0;
          for (int32_t above = parent; above > run.last_kept(); above = step.parents[above])
            path[depth++] = above;
          for (from = kept; depth > 0; from = branch) {
            layer.replay(math, step.log_rows[path[--depth]], task, from, branch);
          }
        }
        take(token, from, branch);
        layer.log_update(step.log_rows[token], task, update);
      }
    }
  });
}

void commit_drafts(Context& context, Tensor commits, Output windows, Tensor logged_inputs, Output states,
                   Tensor logged_keys, Tensor logged_updates, Tensor logged_decays) {
  const States layer(states, logged_keys, logged_updates, logged_decays);
  windows.expect("windows", DType::kFloat32, {states.shape[0], kAny, kAny});
  const int64_t past = windows.shape[1], channels = windows.shape[2];
  logged_inputs.expect("logged_inputs", DType::kFloat32, {logged_keys.shape[0], channels});
  const std::vector<Commit> accepted = read_commits(commits, states.shape[0], logged_keys.shape[0]);

  for (const Commit& commit : accepted) {
    for (int64_t row = 0; row < past; ++row) {
      const int64_t old_row = row + commit.count;
      const float* from =
          old_row < past ? windows.at(commit.source, old_row) : logged_inputs.at(commit.rows[old_row - past]);
      std::memmove(windows.at(commit.target, row), from, channels * sizeof(float));
    }
  }
  context.pool.run(layer.tasks(), [&](int64_t task, int) {
    for (const Commit& commit : accepted) {
      float *from = layer.strip(commit.source, task), *to = layer.strip(commit.target, task);
      if (!commit.count) std::memmove(to, from, layer.key_size() * kStripWidth * sizeof(float));
      for (int64_t i = 0; i < commit.count; ++i)
        layer.replay(context.math, commit.rows[i], task, i ? to : from, to);
    }
  });
}

}  // namespace ascend_llm
