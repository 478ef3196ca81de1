// Times llama.cpp on given tokens. Its own benchmarks draw random ones, and an MoE's speed depends on them.
//
//   llama_cpp_driver MODEL THREADS FLASH OPTION BATCH LENGTH STEPS SAVE_TO LOAD_FROM LOGITS_TO < token ids
//   llama_cpp_driver MODEL OUT FILE_TYPE    (quantises)
//
// OPTION makes llama.cpp keep one KV cache for all requests. Built with -DIK, it makes ik_llama.cpp repack
// weights.
//
// SAVE_TO and LOAD_FROM name a file for the first prompt's KV cache, and LOGITS_TO one for the float32 logits
// of every prompt token. Each may be empty. Prints one JSON object.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "llama.h"
#ifndef IK
#include "ggml-cpu.h"
#endif

namespace {

void require(bool ok, const char* what) {
  if (ok) return;
  std::fprintf(stderr, "llama.cpp could not %s\n", what);
  std::exit(1);
}

struct Entry {
  llama_seq_id sequence;
  llama_pos position;
  llama_token token;
  bool wants_logits;
};

#ifdef IK
llama_context* open_model(const char* path, llama_context_params settings, bool flash, bool repack) {
  llama_model_params loading = llama_model_default_params();
  loading.repack_tensors = repack;
  loading.use_mmap = !repack;
  loading.flash_attn = settings.flash_attn = flash;
  llama_model* model = llama_model_load_from_file(path, loading);
  return model ? llama_init_from_model(model, settings) : nullptr;
}

bool decode(llama_context* context, const Entry* entries, int count) {
  static llama_batch batch = llama_batch_init(llama_n_batch(context), 0, 1);
  batch.n_tokens = count;
  for (int i = 0; i < count; ++i) {
    batch.token[i] = entries[i].token;
    batch.pos[i] = entries[i].position;
    batch.n_seq_id[i] = 1;
    batch.seq_id[i][0] = entries[i].sequence;
    batch.logits[i] = entries[i].wants_logits;
  }
  return llama_decode(context, batch) == 0;
}

void forget(llama_context* context, llama_seq_id sequence, llama_pos from) {
  llama_kv_cache_seq_rm(context, sequence, from, -1);
}
#else
llama_context* open_model(const char* path, llama_context_params settings, bool flash, bool unified) {
  settings.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  settings.kv_unified = unified;
  llama_model* model = llama_model_load_from_file(path, llama_model_default_params());
  llama_context* context = model ? llama_init_from_model(model, settings) : nullptr;
  ggml_threadpool_params pool = ggml_threadpool_params_default(settings.n_threads);  // as llama-bench does
  if (context) llama_attach_threadpool(context, ggml_threadpool_new(&pool), nullptr);
  return context;
}

bool decode(llama_context* context, const Entry* entries, int count) {
  static llama_batch_ext* batch = llama_batch_ext_init(context);
  llama_batch_ext_clear(batch);
  for (int i = 0; i < count; ++i) {
    const int row = llama_batch_ext_add_token(batch, entries[i].sequence, entries[i].token);
    require(row >= 0, "add a token");
    llama_batch_ext_set_pos(batch, row, &entries[i].position);
    llama_batch_ext_set_output_logits(batch, row, entries[i].wants_logits);
  }
  return llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch) == 0;
}

void forget(llama_context* context, llama_seq_id sequence, llama_pos from) {
  llama_memory_seq_rm(llama_get_memory(context), sequence, from, -1);
}
#endif

// Appends the greedy tokens to `chosen`. Returns the seconds taken, without those of choosing.
double run(llama_context* context, const std::vector<Entry>& entries, std::vector<llama_token>& chosen,
           std::FILE* logits_file = nullptr) {
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
  int64_t microseconds = 0;
  for (size_t first = 0; first < entries.size(); first += llama_n_batch(context)) {
    const size_t last = std::min<size_t>(entries.size(), first + llama_n_batch(context));
    const int64_t start = ggml_time_us();
    require(decode(context, &entries[first], last - first), "run a step");
    llama_synchronize(context);
    microseconds += ggml_time_us() - start;
    for (size_t i = first; i < last; ++i) {
      if (!entries[i].wants_logits) continue;
      const float* logits = llama_get_logits_ith(context, i - first);
      chosen.push_back(std::max_element(logits, logits + vocabulary) - logits);
      if (logits_file)
        require(std::fwrite(logits, sizeof(float) * vocabulary, 1, logits_file), "write the logits");
    }
  }
  return microseconds * 1e-6;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc == 4) {
    llama_model_quantize_params settings = llama_model_quantize_default_params();
    settings.ftype = static_cast<llama_ftype>(std::atoi(argv[3]));
    return llama_model_quantize(argv[1], argv[2], &settings);
  }
  require(argc == 11, "read its arguments");
  const int threads = std::atoi(argv[2]), sequences = std::atoi(argv[5]);
  const int length = std::atoi(argv[6]), steps = std::atoi(argv[7]);
  const char *save_to = argv[8], *load_from = argv[9], *logits_to = argv[10];

  llama_backend_init();
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = sequences * (length + steps + 1);
  settings.n_seq_max = sequences;
  settings.n_threads = settings.n_threads_batch = threads;
  llama_context* context = open_model(argv[1], settings, std::atoi(argv[3]), std::atoi(argv[4]));
  require(context, "load the model");

  std::vector<Entry> prompts;
  for (int i = 0; i < sequences * length; ++i) {
    prompts.push_back({i / length, i % length, 0, i % length == length - 1});
    require(bool(std::cin >> prompts.back().token), "read the prompts");
  }

  // A run that times only the prefill must first touch the buffers of a full step.
  const size_t warm_up = std::min<size_t>(prompts.size(), steps || *logits_to ? 16 : llama_n_ubatch(context));
  std::vector<llama_token> chosen;
  run(context, {prompts.begin(), prompts.begin() + warm_up}, chosen);
  for (int sequence = 0; sequence < sequences; ++sequence) forget(context, sequence, 0);
  chosen.clear();

  if (*load_from) {
    llama_token unused;
    size_t count;
    require(llama_state_seq_load_file(context, load_from, 0, &unused, 1, &count), "load the KV cache");
    forget(context, 0, length - 1);
    prompts.erase(prompts.begin(), prompts.begin() + length - 1);
  }
  std::FILE* logits_file = nullptr;
  if (*logits_to) {
    require(!steps && (logits_file = std::fopen(logits_to, "wb")), "open a file for a prefill's logits");
    for (Entry& entry : prompts) entry.wants_logits = true;
  }
  const double prefill = run(context, prompts, chosen, logits_file);
  require(!logits_file || std::fclose(logits_file) == 0, "write the logits");
  if (*save_to)
    require(llama_state_seq_save_file(context, save_to, 0, chosen.data(), 1), "save the KV cache");

  double decoding = 0;
  for (int step = 0; step < steps; ++step) {
    std::vector<Entry> entries;
    for (int i = 0; i < sequences; ++i)
      entries.push_back({i, length + step, chosen[step * sequences + i], true});
    decoding += run(context, entries, chosen);
  }

  std::printf("{\"prefill_seconds\": %.6f, \"decode_seconds\": %.6f, \"tokens\": [", prefill, decoding);
  for (int step = 0; step <= steps; ++step) std::printf("%s%d", step ? ", " : "", chosen[step * sequences]);
  std::printf("]}\n");
  llama_free(context);
}
