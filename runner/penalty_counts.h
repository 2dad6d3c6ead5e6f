// The penalties' counts of a request that is being added.
#pragma once

#include "sampling/jobs/slot.h"

namespace samedraw {

// Fills a history in the host's memory with what `recount` would, and returns how many tokens are
// distinct. It takes a radix sort of the `length` tokens where that takes a histogram, so its cost
// does not grow with the vocabulary. Stateless sampling pays it for every row of every step.
int count_by_sorting(const Slot& slot, int length, int vocab_size);

}  // namespace samedraw
