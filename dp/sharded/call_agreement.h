// How the ranks of a sharded runner make sure that they make the same calls. This is all that
// lockstep changes.
#pragma once

#include "dp/group/round.h"

namespace samedraw::dp {

class CallAgreement {
 public:
  // Checks one call. It throws if this rank cannot make the call, and gives the round the values
  // that the ranks must agree on. It must not change a request, unless a failed call undoes that.
  using Check = std::function<void(Round&)>;

  // `runner_number` tells this runner from others on the group.
  CallAgreement(Group& group, bool lockstep, std::int64_t runner_number);

  // Runs `check` in a round, and returns what each rank sent. In lockstep there is no round and
  // nothing is returned: the call only goes into the digest, which the next step compares.
  std::vector<Payload> agree(std::string_view call, const Check& check);
  // The same for a call that needs a round even in lockstep.
  std::vector<Payload> agree_in_round(std::string_view call, const Check& check) const;

  // Runs `work`, which changes requests after the ranks have agreed. If it throws, other ranks may
  // have gone through with it, so all later calls are refused.
  void commit(const std::function<void()>& work);

  void add_to_digest(std::string_view text);
  // A hash of all calls so far that had no round.
  [[nodiscard]] std::uint64_t digest() const { return digest_; }

 private:
  void check_in_step() const;

  Group& group_;
  bool lockstep_;
  std::int64_t runner_number_;
  std::uint64_t digest_ = 0;
  bool out_of_step_ = false;
};

}  // namespace samedraw::dp
