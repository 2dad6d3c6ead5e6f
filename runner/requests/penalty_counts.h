// The penalties' counts of a request that is being added.
#pragma once

#include "sampling/jobs/slot.h"

namespace samedraw {

// Fills a history in the host's memory with what `recount` would, and returns how many tokens are
// distinct. It sorts the `length` tokens, where `recount` fills a bin for each id of the
// vocabulary. Stateless sampling pays for this in every row of every step.
int count_by_sorting(const Slot& slot, int length, int vocab_size);

}  // namespace samedraw
