#include "timing.h"

#include <algorithm>
#include <bitset>
#include <deque>
#include <limits>
#include <unordered_map>

namespace sass {
namespace {

// A multiprocessor of compute capability 9.0.
constexpr unsigned kSchedulers = 4;
constexpr unsigned kMostWarps = 64;
constexpr unsigned kMostBlocks = 32;
constexpr unsigned kRegistersPerScheduler = 16384;
constexpr std::size_t kSharedBytes = 228 << 10;
constexpr unsigned kSectorBytes = 32;

// Assumed. Each opcode's own latency is in its table.
constexpr Cycles kGlobalLatency = 270;  // every miss is served by the second level of cache
constexpr Cycles kBarrierLatency = 20;
constexpr Cycles kJumpLatency = 8;
constexpr Cycles kOperandLatency = 8;  // until an instruction has read its registers

// Multiprocessors take turns this long, so that their atomics happen in about the order of time.
constexpr Cycles kTurn = 128;
constexpr Cycles kNever = std::numeric_limits<Cycles>::max();

// The scheduling that the compiler has encoded in an instruction.
struct Control {
  static constexpr unsigned kScoreboards = 6;

  explicit Control(const Line& line)
      : stall(std::max<Cycles>(static_cast<Cycles>(line.encoding[1] >> 41 & 15), 1)),
        on_result(line.encoding[1] >> 46 & 7),
        on_operands(line.encoding[1] >> 49 & 7),
        awaited(line.encoding[1] >> 52 & 63) {}

  Cycles stall;
  // The scoreboards that it holds until it has written and read. 7 is none.
  unsigned on_result, on_operands;
  Mask awaited;
};

struct Resident;

struct WarpClock {
  Warp* warp;
  Resident* resident;
  Cycles free_at = 0;
  std::array<Cycles, Control::kScoreboards> scoreboards{};
  // When its next instruction could issue if it had the scheduler to itself, and to which pipe.
  Cycles ready_at = kNever;
  Pipe pipe{};
};

// A place for one block on a multiprocessor.
struct Resident {
  explicit Resident(const Launch& launch) : block(launch) {}

  Block block;
  std::vector<WarpClock> clocks;
  std::size_t running = 0;
  // When each sector that the block has touched is in the first level of cache. None is evicted.
  std::unordered_map<Wide, Cycles> sectors;
  std::vector<std::pair<unsigned, Cycles>> first_warp_issues;
  Cycles started_at = 0;
};

// Issues one instruction a cycle, from whichever of its warps is ready first.
struct Scheduler {
  void choose() {
    next_at = kNever;
    for (WarpClock* clock : clocks) {
      const Cycles at = std::max({clock->ready_at, free_at, pipe_free_at(clock->pipe)});
      if (at < next_at) std::tie(next_at, next) = std::pair{at, clock};
    }
  }
  Cycles& pipe_free_at(Pipe pipe) { return pipes[static_cast<std::size_t>(pipe)]; }

  std::vector<WarpClock*> clocks;
  Cycles free_at = 0;
  std::array<Cycles, static_cast<std::size_t>(Pipe::kControl) + 1> pipes{};
  WarpClock* next = nullptr;
  Cycles next_at = kNever;
};

struct Grid {
  const Launch& launch;
  std::vector<Control> controls;
  std::size_t blocks_started = 0;
  Profile profile;
  std::unordered_map<Wide, std::bitset<1024>> sectors{};  // that any block has touched

  void touch(Wide sector) {
    auto touched = sectors[sector / 1024][sector % 1024];
    profile.bytes_touched += touched ? 0 : kSectorBytes;
    touched = true;
  }
  [[nodiscard]] bool has_blocks_left() const { return blocks_started < launch.num_blocks(); }
};

class Multiprocessor {
 public:
  explicit Multiprocessor(Grid& grid) : grid_(grid) {}

  void add_block() {
    Resident& resident = residents_.emplace_back(grid_.launch);
    for (Warp& warp : resident.block.warps) resident.clocks.push_back({&warp, &resident});
    for (WarpClock& clock : resident.clocks) {
      schedulers_[num_warps_++ % kSchedulers].clocks.push_back(&clock);
    }
    start_block(resident, 0);
  }

  // Gives whether work is left.
  bool run_until(Cycles limit) {
    for (;;) {
      Scheduler& scheduler = *std::ranges::min_element(schedulers_, {}, &Scheduler::next_at);
      if (scheduler.next_at >= limit) return scheduler.next_at != kNever;
      issue(scheduler);
    }
  }

 private:
  void start_block(Resident& resident, Cycles at) {
    resident.block.start(grid_.blocks_started++);
    resident.sectors.clear();
    resident.first_warp_issues.clear();
    resident.started_at = at;
    for (WarpClock& clock : resident.clocks) clock.scoreboards = {};
    resume(resident, at);
  }

  void resume(Resident& resident, Cycles at) {
    resident.running = resident.clocks.size();
    for (WarpClock& clock : resident.clocks) {
      clock.free_at = at;
      look_ahead(clock);
    }
    for (Scheduler& scheduler : schedulers_) scheduler.choose();
  }

  void look_ahead(WarpClock& clock) const {
    const Warp& warp = *clock.warp;
    clock.ready_at = warp.active != 0 ? clock.free_at : kNever;
    if (warp.active == 0) return;
    clock.pipe = grid_.launch.kernel->code[warp.pc].cost.pipe;
    for_lanes(grid_.controls[warp.pc].awaited, [&](unsigned scoreboard) {
      clock.ready_at = std::max(clock.ready_at, clock.scoreboards[scoreboard]);
    });
  }

  void issue(Scheduler& scheduler) {
    const Cycles now = scheduler.next_at;
    WarpClock& clock = *scheduler.next;
    Warp& warp = *clock.warp;
    Resident& resident = *clock.resident;
    const Cost& cost = grid_.launch.kernel->code[warp.pc].cost;
    const Control& control = grid_.controls[warp.pc];
    ++grid_.profile.runs[warp.pc];
    if (warp.index == 0) resident.first_warp_issues.emplace_back(warp.pc, now);
    warp.step();

    clock.free_at = now + control.stall + warp.last.jumps * kJumpLatency;
    Cycles started = now, done = now + cost.latency;
    if (cost.pipe == Pipe::kMemory && warp.last.on != 0) {
      started = std::max(now, memory_free_at_);
      memory_free_at_ = started + cost.memory_interval +
                        (cost.lanes_in_turn ? std::popcount(warp.last.on) / 2 : 0);
      done = std::max(started + cost.latency, access_memory(clock, cost.traffic, now));
    } else if (cost.pipe == Pipe::kMemory) {
      done = now + Cost{}.latency;
    }
    const auto hold = [&](unsigned scoreboard, Cycles until) {
      if (scoreboard >= Control::kScoreboards) return;
      clock.scoreboards[scoreboard] = std::max(clock.scoreboards[scoreboard], until);
    };
    hold(control.on_result, done);
    hold(control.on_operands, started + kOperandLatency);
    scheduler.free_at = now + 1;
    scheduler.pipe_free_at(cost.pipe) = now + cost.interval;

    look_ahead(clock);
    scheduler.choose();
    if (warp.active == 0 && --resident.running == 0) meet(resident);
  }

  // Gives the time by which global memory has answered.
  Cycles access_memory(WarpClock& clock, Traffic traffic, Cycles now) {
    const Warp& warp = *clock.warp;
    auto& sectors = clock.resident->sectors;
    if (traffic == Traffic::kInvalidate) sectors.clear();
    if (traffic == Traffic::kFence) clock.free_at += kGlobalLatency;
    Cycles answered = now;
    Wide previous = 0;
    for_lanes(warp.last.global_lanes, [&](unsigned lane) {
      const Wide sector = warp.last.addresses[lane] / kSectorBytes;
      if (sector == previous) return;
      previous = sector;
      const auto [entry, is_new] = sectors.try_emplace(sector, now + kGlobalLatency);
      if (is_new) grid_.touch(sector);
      const Cycles cached = entry->second;
      if (traffic == Traffic::kLoad) answered = std::max(answered, cached);
      if (traffic == Traffic::kUncached) answered = now + kGlobalLatency;
    });
    return answered;
  }

  // All of a block's warps have come to a barrier, or to their end.
  void meet(Resident& resident) {
    const Cycles at = std::ranges::max(resident.clocks, {}, &WarpClock::free_at).free_at;
    if (resident.block.pass_barrier()) return resume(resident, at + kBarrierLatency);
    if (Profile& profile = grid_.profile; at > profile.cycles) {
      profile.cycles = at;
      std::ranges::fill(profile.waits, 0);
      Cycles previous = resident.started_at;
      for (const auto& [pc, issued] : resident.first_warp_issues) {
        profile.waits[pc] += issued - previous;
        previous = issued;
      }
    }
    if (grid_.has_blocks_left()) start_block(resident, at);
  }

  Grid& grid_;
  std::deque<Resident> residents_;
  std::array<Scheduler, kSchedulers> schedulers_;
  unsigned num_warps_ = 0;
  Cycles memory_free_at_ = 0;
};

}  // namespace

unsigned resident_blocks(const Launch& launch) {
  // A thread's registers are allotted 8 at a time, and a block's shared memory 128 bytes at a time.
  const unsigned registers = (launch.kernel->listing.registers + 7) / 8 * 8 * kLanes;
  const unsigned warps = std::min(kRegistersPerScheduler / registers * kSchedulers, kMostWarps);
  const auto by_memory = kSharedBytes / ((launch.shared_bytes() + 127) / 128 * 128);
  return std::min(
      {warps / (launch.threads / kLanes), static_cast<unsigned>(by_memory), kMostBlocks});
}

Profile run_timed(const Launch& launch, int multiprocessors) {
  const std::vector<Line>& lines = launch.kernel->listing.lines;
  Grid grid{launch, {lines.begin(), lines.end()}, 0, {}};
  grid.profile.runs.resize(lines.size());
  grid.profile.waits.resize(lines.size());
  // Blocks are dealt out in turn. Those that find no room go to the first place that comes free.
  std::deque<Multiprocessor> gpu;
  for (int i = 0; i < multiprocessors; ++i) gpu.emplace_back(grid);
  const std::size_t places = gpu.size() * resident_blocks(launch);
  for (std::size_t i = 0; i < places && grid.has_blocks_left(); ++i)
    gpu[i % gpu.size()].add_block();
  bool busy = true;
  for (Cycles limit = kTurn; busy; limit += kTurn) {
    busy = false;
    for (Multiprocessor& multiprocessor : gpu) busy |= multiprocessor.run_until(limit);
  }
  return grid.profile;
}

}  // namespace sass
