#include "dp/sharded/call_agreement.h"
#include "dp/group/channel.h"

namespace samedraw::dp {

CallAgreement::CallAgreement(Group& group, bool lockstep, std::int64_t runner_number)
    : group_(group), lockstep_(lockstep), runner_number_(runner_number) {
  if (lockstep) group.channel().allow_unchecked_sizes();
  add_to_digest(std::to_string(runner_number));
}

std::vector<Payload> CallAgreement::agree(std::string_view call, const Check& check) {
  if (!lockstep_) return agree_in_round(call, check);
  check_in_step();
  add_to_digest(call);  // first, so that a refused call leaves its name
  Round round(group_.size());
  check(round);
  for (const Claim& claim : round.claims()) add_to_digest(claim.value);
  return {};
}

std::vector<Payload> CallAgreement::agree_in_round(std::string_view call,
                                                   const Check& check) const {
  return group_.channel().exchange(call, [&](Round& round) {
    check_in_step();
    round.agree("which ShardedRunner is called", "number " + std::to_string(runner_number_));
    if (lockstep_) round.agree("the calls so far, since the ranks have drifted apart", digest_);
    check(round);
  });
}

void CallAgreement::commit(const std::function<void()>& work) {
  out_of_step_ = true;
  work();
  out_of_step_ = false;
}

void CallAgreement::add_to_digest(std::string_view text) {
  const std::size_t size = text.size();
  digest_ = hash_of(std::as_bytes(std::span(&size, 1)), digest_);
  digest_ = hash_of(std::as_bytes(std::span(text)), digest_);
}

void CallAgreement::check_in_step() const {
  group_.channel().check_in_touch();
  if (!out_of_step_) return;
  throw std::runtime_error(
      "an earlier call failed when some ranks may have committed its tokens. Make a new "
      "ShardedRunner, and add the requests with the output that you have");
}

}  // namespace samedraw::dp
