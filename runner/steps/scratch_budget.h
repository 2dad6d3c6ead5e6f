// Decides how much scratch memory a runner's backend holds. It grows at once and shrinks late, so
// that requests that come and go do not move it at every step.
#pragma once

#include "sampling/device/backend.h"

namespace samedraw {

class RequestTable;

class ScratchBudget {
 public:
  // After this many steps a review shrinks the memory to the most that was needed since the last
  // review.
  static constexpr int kStepsPerReview = 64;

  ScratchBudget(int vocab_size, Backend& backend);

  // Reserves for one call, such as for its number of rows or its grammar.
  void reserve(const ScratchNeeds& needs);
  // Reserves for a request that is about to be added.
  void reserve_for_request(const ScratchNeeds& needs);
  // Reserves for the rest of the runner's life, since a graph may be replayed without the host
  // knowing.
  void pin(const ScratchNeeds& needs);
  // Pins all that any request could need.
  void pin_most();

  // Reserves for a step's rows, and holds a review when one is due.
  void start_step(std::int64_t rows, const RequestTable& requests);
  // Frees the memory that was reserved for requests. An empty runner may not see a review for long.
  void after_last_request() noexcept;

 private:
  void shrink() noexcept;

  int vocab_size_;
  Backend& backend_;
  ScratchNeeds pinned_;
  // The most that was needed since the last review.
  ScratchNeeds calls_;
  ScratchNeeds requests_;
  int steps_ = 0;
};

}  // namespace samedraw
