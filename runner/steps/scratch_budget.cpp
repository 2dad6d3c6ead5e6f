#include "runner/steps/scratch_budget.h"

#include "runner/requests/request_table.h"

namespace samedraw {

ScratchBudget::ScratchBudget(int vocab_size, Backend& backend)
    : vocab_size_(vocab_size), backend_(backend) {
  pin({vocab_size});
}

void ScratchBudget::reserve(const ScratchNeeds& needs) {
  backend_.reserve(needs);
  calls_ = calls_ | needs;
}

void ScratchBudget::reserve_for_request(const ScratchNeeds& needs) {
  backend_.reserve(needs);
  requests_ = requests_ | needs;
}

void ScratchBudget::pin(const ScratchNeeds& needs) {
  backend_.reserve(needs);
  pinned_ = pinned_ | needs;
}

void ScratchBudget::pin_most() {
  backend_.reserve_most(vocab_size_);
  pinned_ = ScratchNeeds::most(vocab_size_);
}

void ScratchBudget::start_step(std::int64_t rows, const RequestTable& requests) {
  const ScratchNeeds step{vocab_size_, rows};
  reserve(step);
  if (++steps_ < kStepsPerReview) return;
  shrink();
  steps_ = 0;
  calls_ = step;
  requests_ = requests.needs();
}

void ScratchBudget::after_last_request() noexcept {
  requests_ = {};
  shrink();
}

void ScratchBudget::shrink() noexcept { backend_.shrink(pinned_ | calls_ | requests_); }

}  // namespace samedraw
