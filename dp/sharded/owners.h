// Which rank owns each request, and so samples its whole rows. Ranks that make the same calls reach
// the same answers.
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

  // The request goes to the first of the ranks that own the fewest.
  void add(std::string_view id) {
    const std::scoped_lock lock(mutex_);
    const auto least = std::ranges::min_element(loads_);
    owners_.emplace(id, least - loads_.begin());
    ++*least;
  }

  void remove(std::string_view id) {
    const std::scoped_lock lock(mutex_);
    const auto found = find(id);
    --loads_[found->second];
    owners_.erase(found);
  }

  [[nodiscard]] int of(std::string_view id) const {
    const std::scoped_lock lock(mutex_);
    return find(id)->second;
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
  using Map = std::map<std::string, int, std::less<>>;

  [[nodiscard]] Map::const_iterator find(std::string_view id) const {
    const auto found = owners_.find(id);
    if (found == owners_.end()) refuse_unknown(id);
    return found;
  }

  mutable std::mutex mutex_;
  Map owners_;
  std::vector<int> loads_;  // how many requests each rank owns
};

}  // namespace samedraw::dp
