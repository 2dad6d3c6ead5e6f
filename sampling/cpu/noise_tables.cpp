#include "sampling/cpu/noise_tables.h"

#include <mutex>

#include "sampling/row/draw.h"
#include "sampling/row/row.h"

namespace samedraw {

NoiseTables::NoiseTables(int vocab_size) {
  static std::mutex mutex;
  static std::shared_ptr<const std::vector<std::uint32_t>> longest;
  const std::scoped_lock lock(mutex);
  const int ids = vocab_size + kTileSize;  // A shard's tiles may start at any token.
  if (!longest || std::ssize(*longest) < kLowHashes + ids) {
    std::vector<std::uint32_t> words(kLowHashes + ids);
    for (int hash = 0; hash < kLowHashes; ++hash) words[hash] = Noise::unmixed_hash(hash);
    for (int id = 0; id < ids; ++id) words[kLowHashes + id] = Noise::premixed_id(id);
    longest = std::make_shared<const std::vector<std::uint32_t>>(std::move(words));
  }
  words_ = longest;
  view_ = {words_->data() + kLowHashes, words_->data()};
}

}  // namespace samedraw
