// What a request's rows need, as far as its parameters tell. A GPU uses this to spread long passes
// over many blocks, and to take a fast path. The flags are bits, so that it holds them all in one
// register.
#pragma once

#include "sampling/jobs/slot.h"

namespace samedraw {

struct Plan {
  // The temperature at which the mass of the whole edited row is wanted, if one of the next two
  // holds.
  float edited_temperature = 0;
  // Whether that mass is summed, or only estimated during the first read.
  bool edited_total : 1 = false;
  bool estimated_total : 1 = false;
  // Whether that sum is also kept by range of logit, which brackets the cut of a top-p that is the
  // first filter to drop tokens.
  bool binned_total : 1 = false;
  // Whether the mass of the whole raw row is summed.
  bool raw_total : 1 = false;
  // Whether those sums also serve for an entropy.
  bool entropy : 1 = false;
  // Whether the draw is among so many tokens that it pays to hash them all during the first read.
  bool wide_draw : 1 = false;
  // Takes its place for a request with a watermark, whose tokens are hashed in a launch of its own.
  bool wide_marked_draw : 1 = false;
  // Whether top-p is the last filter and the only one that drops tokens, and nothing but the draw
  // reads what it keeps. See sampling/row/nucleus.h.
  bool top_p_by_rejection : 1 = false;
  // Whether the request's own parameters edit its logits.
  bool edits : 1 = false;
  // Whether the request has a bitmap of allowed tokens.
  bool masked : 1 = false;
  // Whether it has a bitmap of its prompt, for a repetition penalty.
  bool penalises_prompt : 1 = false;
  // Whether the rows after drafts can be sampled before those drafts are in the history.
  bool independent_rows : 1 = false;
  // Whether a new token changes nothing of the request but its tokens, its finish reason and that
  // one token's count.
  bool untracked : 1 = false;
  // Whether the GPU's fast path has every feature that the request uses, and is likely to finish
  // its rows.
  bool common : 1 = false;
};

Plan plan_for(const Slot& slot);

}  // namespace samedraw
