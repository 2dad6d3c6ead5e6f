// A round is one exchange among all ranks of a `Group`: see `Channel::exchange`.
#pragma once

#include "dp/group/encoding.h"
#include "dp/group/header.h"
#include "runner/outputs/packing.h"

namespace samedraw::dp {

// What one rank brings to a round: values that all ranks must share, and a payload for each rank.
class Round {
 public:
  explicit Round(int size) : payloads_(size) {}

  // The round fails unless every rank gives the same value.
  void agree(const char* name, std::string value) { claims_.push_back({name, std::move(value)}); }
  void agree(const char* name, std::integral auto value) { agree(name, text_of(value)); }
  template <class T>
  void agree(const char* name, std::optional<T> value) {
    agree(name, value ? text_of(*value) : "none");
  }

  [[nodiscard]] std::span<const Claim> claims() const { return claims_; }

  void send(int rank, Payload payload) {
    payloads_[rank] = std::make_shared<const Payload>(std::move(payload));
  }
  void send_to_all(Payload payload) {
    payloads_.assign(payloads_.size(), std::make_shared<const Payload>(std::move(payload)));
  }

 private:
  friend class Channel;

  static std::string text_of(bool value) { return value ? "true" : "false"; }
  static std::string text_of(std::integral auto value) { return std::to_string(value); }

  std::vector<Claim> claims_;
  std::vector<std::shared_ptr<const Payload>> payloads_;
};

}  // namespace samedraw::dp
