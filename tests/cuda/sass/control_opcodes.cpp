// Branches, barriers, special registers, and what the lanes of a warp do together.
#include <algorithm>

#include "decoder.h"

namespace sass {
namespace {

constexpr Cost kControl{Pipe::kControl, 1};
constexpr Cost kInteger{Pipe::kInteger, 2};

Execute nothing(Decoder& /*d*/) {
  return [](Warp&, Mask) {};
}

Predicate optional_condition(Decoder& d) {
  return d.next_is_predicate() ? d.source<bool>() : Predicate{};
}

Execute branch(Decoder& d) {
  const Predicate condition = optional_condition(d);
  if (const bool if_diverged = d.take("DIV"); if_diverged || d.take("CONV")) {
    const auto members = d.source<Word>();
    return [=, target = d.label()](Warp& warp, Mask on) {
      const bool diverged = (members.read(warp)[first_lane(on)] & warp.alive) != warp.active;
      if (diverged == if_diverged) warp.jump(on & warp.holds(condition), target);
    };
  }
  // BRA.U is taken by the whole warp or not at all.
  if (d.take("U")) {
    return [=, target = d.label()](Warp& warp, Mask on) {
      if ((on & warp.holds(condition)) == warp.active) warp.jump(warp.active, target);
    };
  }
  return [=, target = d.label()](Warp& warp, Mask on) {
    warp.jump(on & warp.holds(condition), target);
  };
}

// Sends each lane to `base` plus its own offset in bytes.
Execute jump_by_register(Source<Wide> offset, Wide base) {
  return [=](Warp& warp, Mask on) {
    const Lanes<Wide> offsets = offset.read(warp);
    while (on != 0) {
      const Wide chosen = offsets[first_lane(on)];
      const Mask lanes =
          on & lanes_not_zero(each_lane([&](unsigned i) { return Word{offsets[i] == chosen}; }));
      warp.jump(lanes, static_cast<unsigned>((base + chosen) / kInstructionBytes));
      on &= ~lanes;
    }
  };
}

// The caller has put the return address in a register.
Execute call(Decoder& d) {
  if (!d.take("REL") || !d.take("NOINC")) throw Fault("an unknown kind of call");
  return branch(d);
}

Execute return_to_caller(Decoder& d) {
  if (!d.take("REL") || !d.take("NODEC")) throw Fault("an unknown kind of return");
  const Predicate condition = optional_condition(d);
  const auto offset = d.source<Wide>();
  const Execute jump = jump_by_register(offset, Wide{d.label()} * kInstructionBytes);
  return [=](Warp& warp, Mask on) { jump(warp, on & warp.holds(condition)); };
}

Execute branch_by_table(Decoder& d) {
  const auto offset = d.source<Wide>();
  return jump_by_register(offset, Wide{d.index + 1} * kInstructionBytes + to_number(d.next()));
}

Execute exit_lanes(Decoder& d) {
  return [condition = optional_condition(d)](Warp& warp, Mask on) {
    warp.exit(on & warp.holds(condition));
  };
}

Execute trap(Decoder& d) {
  d.ignore({"TRAP"});
  d.immediate();
  return [](Warp&, Mask) { throw Fault("a trap"); };
}

unsigned convergence_barrier(Decoder& d) {
  std::string_view name = d.next();
  if (!strip_prefix(name, "B") || to_number(name) >= Warp::kWarpSync) {
    throw Fault("an unknown convergence barrier");
  }
  return static_cast<unsigned>(to_number(name));
}

// BSSY names the lanes that BSYNC will bring together again. BREAK takes some out.
Execute begin_divergence(Decoder& d) {
  const unsigned barrier = convergence_barrier(d);
  d.label();
  return [=](Warp& warp, Mask on) {
    Lanes<Mask>& members = warp.members[barrier];
    members = each_lane([&](unsigned lane) { return has_lane(on, lane) ? on : members[lane]; });
  };
}

Execute end_divergence(Decoder& d) {
  return [barrier = convergence_barrier(d)](Warp& warp, Mask on) { warp.converge(on, barrier); };
}

Execute leave_divergence(Decoder& d) {
  const Predicate condition = optional_condition(d);
  return [=, barrier = convergence_barrier(d)](Warp& warp, Mask on) {
    for (Mask& members : warp.members[barrier]) members &= ~(on & warp.holds(condition));
  };
}

// A function saves and restores the convergence barriers that it uses.
Execute move_barrier(Decoder& d) {
  d.ignore({"32"});
  if (d.peek().starts_with('B')) {
    const unsigned barrier = convergence_barrier(d);
    return [=, source = d.source<Word>()](Warp& warp, Mask on) {
      const Lanes<Word> saved = source.read(warp);
      for_lanes(on, [&](unsigned lane) { warp.members[barrier][lane] = saved[lane]; });
    };
  }
  const auto target = d.target<Word>();
  return [=, barrier = convergence_barrier(d), clears = d.take("CLEAR")](Warp& warp, Mask on) {
    target.write(warp, on, warp.members[barrier]);
    if (clears) for_lanes(on, [&](unsigned lane) { warp.members[barrier][lane] = 0; });
  };
}

Execute sync_warp(Decoder& d) {
  const auto members = d.take("ALL") ? Source<Word>{.immediate = kAllLanes} : d.source<Word>();
  if (d.take("COLLECTIVE")) d.label();
  return [=](Warp& warp, Mask on) {
    const Lanes<Mask> masks = members.read(warp);
    for_lanes(on, [&](unsigned lane) { warp.members[Warp::kWarpSync][lane] = masks[lane]; });
    warp.converge(on, Warp::kWarpSync);
  };
}

Execute sync_block(Decoder& d) {
  using enum Block::Reduction;
  d.ignore({"DEFER_BLOCKING"});
  d.expect("0x0");  // the barrier of __syncthreads
  if (!d.choose<bool>({{"SYNC", false}, {"RED", true}})) {
    return [](Warp& warp, Mask on) { warp.wait_for_block(on); };
  }
  const auto reduction =
      d.choose<Block::Reduction>({{"POPC", kCount}, {"AND", kAll}, {"OR", kAny}});
  return [=, vote = d.source<bool>()](Warp& warp, Mask on) {
    warp.block->votes.reduction = reduction;
    warp.block->votes.count += std::popcount(on & warp.holds(vote));
    warp.wait_for_block(on);
  };
}

Execute read_block_votes(Decoder& d) {
  if (!d.take("RESULT")) throw Fault("an unknown or missing modifier");
  const auto count = d.target<Word>();
  return [=, outcome = d.optional_predicate()](Warp& warp, Mask on) {
    const Block::Votes votes = warp.block->last_votes;
    const bool needs_all = votes.reduction == Block::Reduction::kAll;
    count.fill(warp, on, votes.count);
    outcome.set(warp, on,
                votes.count >= (needs_all ? warp.block->launch.threads : 1) ? kAllLanes : 0);
  };
}

Execute read_special(Decoder& d) {
  using Read = Word (*)(const Warp&, unsigned lane);
  constexpr Read kZero = [](const Warp&, unsigned) { return 0U; };
  static const std::map<std::string_view, Read> registers = {
      {"SR_TID.X", [](const Warp& warp, unsigned lane) { return warp.index * kLanes + lane; }},
      {"SR_TID.Y", kZero},  // the harness launches only blocks of one dimension
      {"SR_TID.Z", kZero},
      {"SR_CTAID.X", [](const Warp& warp, unsigned) { return warp.block->index[0]; }},
      {"SR_CTAID.Y", [](const Warp& warp, unsigned) { return warp.block->index[1]; }},
      {"SR_CTAID.Z", [](const Warp& warp, unsigned) { return warp.block->index[2]; }},
      {"SR_CgaCtaId", kZero},  // the block's rank in its cluster
      {"SR_LANEID", [](const Warp&, unsigned lane) { return lane; }},
      {"SR_EQMASK", [](const Warp&, unsigned lane) { return 1U << lane; }},
      {"SR_LTMASK", [](const Warp&, unsigned lane) { return (1U << lane) - 1; }},
      {"SR_LEMASK", [](const Warp&, unsigned lane) { return (2U << lane) - 1; }},
      {"SR_GTMASK", [](const Warp&, unsigned lane) { return -(2U << lane); }},
      {"SR_GEMASK", [](const Warp&, unsigned lane) { return -(1U << lane); }},
      {"SR_SWINHI", [](const Warp&, unsigned) { return kSharedWindow; }},
  };
  const auto target = d.target<Word>();
  const auto found = registers.find(d.next());
  if (found == registers.end()) throw Fault("an unknown special register");
  return [=, read = found->second](Warp& warp, Mask on) {
    target.write(warp, on, each_lane([&](unsigned lane) { return read(warp, lane); }));
  };
}

Execute clear_pair(Decoder& d) {
  const auto target = d.target<Wide>();
  d.expect("SRZ");
  return [=](Warp& warp, Mask on) { target.fill(warp, on, 0); };
}

Execute to_uniform(Decoder& d) {
  const auto target = d.target<Word>();
  return [=, source = d.source<Word>()](Warp& warp, Mask on) {
    target.fill(warp, on, source.read(warp)[first_lane(on)]);
  };
}

Execute vote(Decoder& d) {
  const bool needs_all = d.choose<bool>({{"ALL", true}, {"ANY", false}});
  const auto ballot = d.next_is_predicate() ? Target<Word>{} : d.target<Word>();
  const auto outcome = d.target<bool>();
  return [=, condition = d.source<bool>()](Warp& warp, Mask on) {
    const Mask ayes = on & warp.holds(condition);
    ballot.fill(warp, on, ayes);
    outcome.set(warp, on, (needs_all ? ayes == on : ayes != 0) ? kAllLanes : 0);
  };
}

Execute reduce(Decoder& d) {
  using Combine = Long (*)(Long, Long);
  const auto combine = d.choose<Combine>({{"SUM", [](Long a, Long b) { return a + b; }},
                                          {"MIN", [](Long a, Long b) { return std::min(a, b); }},
                                          {"MAX", [](Long a, Long b) { return std::max(a, b); }},
                                          {"OR", [](Long a, Long b) { return a | b; }},
                                          {"XOR", [](Long a, Long b) { return a ^ b; }}},
                                         [](Long a, Long b) { return a & b; });
  const Long sign = d.take("S32") ? 0x80000000 : 0;
  const auto target = d.target<Word>();
  return [=, source = d.source<Word>()](Warp& warp, Mask on) {
    const Lanes<Word> values = source.read(warp);
    const auto extended = [&](unsigned lane) { return (values[lane] ^ sign) - sign; };
    Long total = extended(first_lane(on));
    for_lanes(on & (on - 1), [&](unsigned lane) { total = combine(total, extended(lane)); });
    target.fill(warp, on, static_cast<Word>(total));
  };
}

Execute match(Decoder& d) {
  if (!d.take("ANY")) throw Fault("an unknown or missing modifier");
  const auto target = d.target<Word>();
  return [=, source = d.source<Word>()](Warp& warp, Mask on) {
    const Lanes<Word> values = source.read(warp);
    target.write(warp, on, each_lane([&](unsigned lane) {
                   const auto same = [&](unsigned i) { return Word{values[i] == values[lane]}; };
                   return on & lanes_not_zero(each_lane(same));
                 }));
  };
}

// As PTX defines shfl.sync. The last operand has a segment's mask in its second byte, and the
// bound within the segment in its first.
Execute shuffle(Decoder& d) {
  enum class Mode { kIndex, kUp, kDown, kButterfly };
  const auto mode = d.choose<Mode>({{"IDX", Mode::kIndex},
                                    {"UP", Mode::kUp},
                                    {"DOWN", Mode::kDown},
                                    {"BFLY", Mode::kButterfly}});
  const auto in_range = d.target<bool>();
  const auto target = d.target<Word>();
  const std::array in{d.source<Word>(), d.source<Word>(), d.source<Word>()};
  return [=](Warp& warp, Mask on) {
    const Lanes<Word> values = in[0].read(warp), by = in[1].read(warp), limits = in[2].read(warp);
    const Lanes<Word> from = each_lane([&](unsigned lane) {
      const Word b = by[lane] & 31, segment = limits[lane] >> 8 & 31;
      const Word bound = (lane & segment) | (limits[lane] & 31 & ~segment);
      if (mode == Mode::kUp) return lane >= bound + b ? lane - b : kLanes;
      Word other = (lane & segment) | (b & ~segment);
      if (mode == Mode::kDown) other = lane + b;
      if (mode == Mode::kButterfly) other = lane ^ b;
      return other <= bound ? other : kLanes;
    });
    Lanes<Word> results = values;
    for_lanes(on, [&](unsigned lane) {
      if (from[lane] == kLanes) return;
      if (!has_lane(on, from[lane])) throw Fault("a shuffle from a lane that takes no part");
      results[lane] = values[from[lane]];
    });
    target.write(warp, on, results);
    in_range.write(warp, on, each_lane([&](unsigned lane) { return kLanes - from[lane]; }));
  };
}

}  // namespace

std::vector<Opcode> control_opcodes() {
  return {
      {"BRA", kControl, branch},
      {"BRX", kControl, branch_by_table},
      {"CALL", kControl, call},
      {"RET", kControl, return_to_caller},
      {"EXIT", kControl, exit_lanes},
      {"BPT", kControl, trap},
      {"BSSY", kControl, begin_divergence},
      {"BSYNC", kControl, end_divergence},
      {"BREAK", kControl, leave_divergence},
      {"BMOV", {Pipe::kControl, 1, 20}, move_barrier},
      {"WARPSYNC", kControl, sync_warp},
      {"BAR", kControl, sync_block},
      {"B2R", {Pipe::kControl, 1, 25}, read_block_votes},
      {"S2R", {Pipe::kControl, 1, 25}, read_special},
      {"S2UR", {Pipe::kUniform, 2, 25}, read_special},
      {"CS2R", kInteger, clear_pair},
      {"R2UR", {Pipe::kUniform, 2, 12}, to_uniform},
      {"VOTE", kInteger, vote},
      {"VOTEU", {Pipe::kUniform, 2}, vote},
      {"REDUX", {Pipe::kUniform, 8, 25}, reduce},
      {"MATCH", {Pipe::kUniform, 8, 25}, match},
      {"SHFL", {Pipe::kMemory, 2, 24}, shuffle},
      {"NOP", kControl, nothing},
      {"YIELD", kControl, nothing},
      {"ENDCOLLECTIVE", kControl, nothing},
      // Errors are reported at once, so there are none to wait for.
      {"ERRBAR", kControl, nothing},
      {"CGAERRBAR", kControl, nothing},
      // Letting the next launch start, and waiting for the last. Launches never overlap here.
      {"PREEXIT", kControl, nothing},
      {"ACQBULK", kControl, nothing},
  };
}

}  // namespace sass
