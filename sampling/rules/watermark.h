// Gumbel-max watermarks: which rows are marked, and the noise that a key and a context give them.
// All of it follows from the history's tokens, so it needs no state to resume or to roll back.
#pragma once

#include "sampling/row/draw.h"
#include "sampling/row/philox.h"
#include "sampling/rules/history.h"

namespace samedraw {

// Which of SGLang's two keys marks the context with this hash.
SAMEDRAW_TEAM inline __attribute__((always_inline)) std::uint64_t key_by_coin(
    const WatermarkKeys& keys, std::uint32_t context) {
  const auto word_at = [&](int i) {
    const std::uint64_t key = i < 2 ? keys.first : keys.second;
    return i < 4 ? static_cast<std::uint32_t>(key >> (i % 2 * 32)) : context;
  };
  return Noise::hash_words(5, word_at) < keys.coin_limit ? keys.first : keys.second;
}

// Which of vLLM's two keys marks the row that has this seeded noise.
SAMEDRAW_INLINE std::uint64_t key_by_draw(const WatermarkKeys& keys, const Noise& noise) {
  double lead = 0;  // of the second key
  SAMEDRAW_NO_UNROLL
  for (int i = 0; i < 2; ++i) lead = gumbel(noise.hash(i)) - lead;
  return lead + keys.logits[1] > keys.logits[0] ? keys.second : keys.first;
}

// Calls use(noise), for the context of `size` ids that id_at(i) gives. Under vLLM's scheme the
// caller has chosen `vllm_key`.
template <class IdAt, class F>
SAMEDRAW_TEAM inline __attribute__((always_inline)) auto with_keyed_noise(const WatermarkKeys& keys,
                                                                          std::uint64_t vllm_key,
                                                                          int size, IdAt id_at,
                                                                          F use) {
  if (keys.scheme == WatermarkScheme::vllm) return use(PhiloxNoise(vllm_key, size, id_at));
  const std::uint32_t context = Noise::hash_words(size, id_at);
  return use(SglangNoise(keys.two ? key_by_coin(keys, context) : keys.first, context));
}

// The context of the row that follows a history of `committed` tokens and the drafts `ahead`.
template <class Team>
class MarkedRow {
 public:
  SAMEDRAW_TEAM MarkedRow(Team& team, const Slot& slot, int committed, IdSpan ahead)
      : team_(team),
        slot_(slot),
        watermark_(slot.watermark),
        tokens_(slot.history.tokens),
        committed_(committed),
        ahead_(ahead.data()),
        length_(committed + size_of(ahead)) {}

  // If not, the row gets the ordinary draw.
  [[nodiscard]] SAMEDRAW_TEAM bool is_marked() const {
    return length_ >= watermark_.first_marked && !is_repeated();
  }

  // Calls use(noise), for a row that is marked.
  template <class F>
  SAMEDRAW_TEAM auto with_noise(F use) const {
    const int size = lesser(watermark_.width, length_);
    const auto id_at = [&](int i) {
      const int in_output = length_ - size + i - slot_.prompt_length;
      const IdSpan tail = watermark_.prompt_tail;
      return in_output < 0 ? tail[size_of(tail) + in_output] : at(length_ - size + i);
    };
    const WatermarkKeys& keys = watermark_.keys;
    std::uint64_t key = keys.first;
    if (keys.two && keys.scheme == WatermarkScheme::vllm)
      key = key_by_draw(keys, Noise(slot_.seed, slot_.position_offset + length_));
    return with_keyed_noise(keys, key, size, id_at, use);
  }

 private:
  [[nodiscard]] SAMEDRAW_TEAM std::int32_t at(int index) const {
    return *(index < committed_ ? tokens_ + index : ahead_ + (index - committed_));
  }

  // Whether the context also came before the token at some earlier position. The same noise again
  // would favour the same token, and so lead into a loop.
  [[nodiscard]] SAMEDRAW_TEAM bool is_repeated() const {
    const int first = greater(watermark_.first_searched, length_ - watermark_.max_history);
    if (first >= length_) return false;
    const auto same_context = [&](int position) {
      SAMEDRAW_NO_UNROLL
      for (int back = 1; back <= watermark_.width; ++back) {
        if (at(position - back) != at(length_ - back)) return false;
      }
      return true;
    };
    // Among the committed tokens, a context's two ends rule out nearly every position.
    const int end = greater(lesser(committed_ + 1, length_), first);
    const auto same_ends = [oldest = at(length_ - watermark_.width), newest = at(length_ - 1),
                            starts = tokens_ + (first - watermark_.width),
                            ends = tokens_ + (first - 1)](int i) {
      return (static_cast<int>(starts[i] == oldest) & static_cast<int>(ends[i] == newest)) != 0;
    };
    if (team_.any_where(end - first, same_ends, [&](int i) { return same_context(first + i); }))
      return true;
    SAMEDRAW_NO_UNROLL
    for (int position = end; position < length_; ++position) {
      if (same_context(position)) return true;
    }
    return false;
  }

  Team& team_;
  const Slot& slot_;
  const Marking& watermark_;
  const std::int32_t* tokens_;
  int committed_;
  const std::int32_t* ahead_;
  int length_;
};

}  // namespace samedraw
