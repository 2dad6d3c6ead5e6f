// Which rank samples each request, and with what seed. Ranks that make the same calls reach the
// same answers.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "runner/checks.h"

namespace samedraw::dp {

// Any thread may read it while one changes it.
class Owners {
 public:
  explicit Owners(int ranks) : loads_(ranks) {}

  // The lowest of the ranks with the fewest requests.
  [[nodiscard]] int next() const {
    const std::scoped_lock lock(mutex_);
    return static_cast<int>(std::min_element(loads_.begin(), loads_.end()) - loads_.begin());
  }

  void add(std::string_view id, int rank, std::uint64_t seed) {
    const std::scoped_lock lock(mutex_);
    owners_.emplace(id, Record{rank, seed});
    ++loads_[rank];
  }

  void remove(std::string_view id) {
    const std::scoped_lock lock(mutex_);
    const auto found = find(id);
    --loads_[found->second.rank];
    owners_.erase(found);
  }

  [[nodiscard]] int of(std::string_view id) const {
    const std::scoped_lock lock(mutex_);
    return find(id)->second.rank;
  }

  [[nodiscard]] std::uint64_t seed_of(std::string_view id) const {
    const std::scoped_lock lock(mutex_);
    return find(id)->second.seed;
  }

  [[nodiscard]] bool contains(std::string_view id) const {
    const std::scoped_lock lock(mutex_);
    return owners_.contains(id);
  }

  [[nodiscard]] int size() const {
    const std::scoped_lock lock(mutex_);
    return static_cast<int>(owners_.size());
  }

 private:
  struct Record {
    int rank;
    std::uint64_t seed;
  };
  using Map = std::map<std::string, Record, std::less<>>;

  [[nodiscard]] Map::const_iterator find(std::string_view id) const {
    const auto found = owners_.find(id);
    if (found == owners_.end()) refuse_unknown(id);
    return found;
  }

  mutable std::mutex mutex_;
  Map owners_;
  std::vector<int> loads_;
};

}  // namespace samedraw::dp
