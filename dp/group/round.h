// A round is one exchange among all ranks of a `Group`: see `Channel::exchange`.
#pragma once

#include "dp/group/header.h"
#include "runner/outputs/packing.h"
#include "samedraw/dp/group.h"

namespace samedraw::dp {

// What one rank brings to a round.
class Round {
 public:
  explicit Round(int size) : payloads_(size) {}

  // The round fails unless every rank gives the same value.
  void agree(const char* name, std::string value) { claims_.push_back({name, std::move(value)}); }
  void agree(const char* name, std::int64_t value) { agree(name, std::to_string(value)); }

  [[nodiscard]] std::span<const Claim> claims() const { return claims_; }

  void send(int rank, Payload payload) {
    payloads_[rank] = std::make_shared<const Payload>(std::move(payload));
  }
  void send_to_all(Payload payload) {
    payloads_.assign(payloads_.size(), std::make_shared<const Payload>(std::move(payload)));
  }

 private:
  friend class Channel;
  std::vector<Claim> claims_;
  std::vector<std::shared_ptr<const Payload>> payloads_;
};

}  // namespace samedraw::dp
