// The parts of `Noise` that no seed affects, in tables that the whole process shares.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace samedraw {

inline constexpr int kLowHashes = 1 << 17;

class NoiseTables {
 public:
  struct View {
    const std::uint32_t* premixed_ids;    // of each id, and of a tile more
    const std::uint32_t* unmixed_hashes;  // of each hash below kLowHashes
  };

  NoiseTables() = default;
  explicit NoiseTables(int vocab_size);
  [[nodiscard]] View view() const { return view_; }

 private:
  std::shared_ptr<const std::vector<std::uint32_t>> words_;
  View view_{};
};

}  // namespace samedraw
