// The penalties' counts of a request that is being added.
#pragma once

#include "sampling/jobs/slot.h"

namespace samedraw {

// Counts the tokens of a history in the host's memory, and returns how many are distinct. The
// result is that of `recount`, which needs a bin for each id of the vocabulary. Sorting is quicker,
// and `sample` does this for every row of every step.
int count_by_sorting(const Slot& slot, int length, int vocab_size);

}  // namespace samedraw
