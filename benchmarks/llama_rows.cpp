// The loop around a llama.cpp sampler chain, for llama_cpp.py: as in llama.cpp itself, each row of
// logits becomes an array of candidates, which the chain then narrows.
#include <cstddef>
#include <cstdint>
#include <vector>

// The layouts of llama_token_data and llama_token_data_array.
struct Candidate {
  std::int32_t id;
  float logit;
  float probability;
};

struct Candidates {
  Candidate* data;
  std::size_t size;
  std::int64_t selected;
  bool sorted;
};

extern "C" void sample_rows(void (*apply)(void*, Candidates*), void* chain, const float* logits,
                            int rows, int vocab_size, std::int32_t* tokens) {
  static std::vector<Candidate> storage;
  storage.resize(vocab_size);
  for (int row = 0; row < rows; ++row, logits += vocab_size) {
    for (int id = 0; id < vocab_size; ++id) storage[id] = {id, logits[id], 0};
    Candidates candidates{storage.data(), storage.size(), -1, false};
    apply(chain, &candidates);
    tokens[row] = candidates.data[candidates.selected].id;
  }
}
