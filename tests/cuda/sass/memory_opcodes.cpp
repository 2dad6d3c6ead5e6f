// Loads, stores and atomics. Every access is checked for alignment and bounds.
#include <algorithm>
#include <cstring>
#include <sstream>

#include "decoder.h"
#include "harness.h"

namespace sass {
namespace {

enum class Space { kGeneric, kGlobal, kShared, kLocal };

constexpr Cost kCached{Pipe::kMemory, 2, 34};
constexpr Cost kShared{Pipe::kMemory, 2, 24};
constexpr Cost kSharedMatrices{Pipe::kMemory, 2, 30, Traffic::kStore, 4};
constexpr Cost kGlobalAtomic{Pipe::kMemory, 2, 34, Traffic::kUncached};
constexpr Cost kSharedAtomic{Pipe::kMemory, 2, 40, Traffic::kStore, 2, true};

[[noreturn]] void bad_access(const char* what, Wide address) {
  std::ostringstream message;
  message << what << " (0x" << std::hex << address << ")";
  throw Fault(message.str());
}

// The size of an access, and how one of less than a word is extended.
struct Width {
  explicit Width(Decoder& d) {
    std::tie(bytes, sign) = d.choose<std::pair<unsigned, Word>>({{"U8", {1, 0}},
                                                                 {"S8", {1, 0x80}},
                                                                 {"U16", {2, 0}},
                                                                 {"S16", {2, 0x8000}},
                                                                 {"64", {8, 0}},
                                                                 {"128", {16, 0}}},
                                                                {{4, 0}});
  }

  unsigned bytes;
  Word sign;
};

// A sum of registers and an offset, as in desc[UR4][R2.64+0x10] or [R0+UR5].
class Address {
 public:
  Address(const Decoder& d, std::string_view text, bool wide) : wide_(wide) {
    if (strip_prefix(text, "desc[")) cut(text, "]");  // a cache policy
    if (!strip_prefix(text, "[") || !strip_suffix(text, "]")) throw Fault("an unknown address");
    while (!text.empty()) {
      std::string_view term = cut(text, "+");
      if (term.find('R') == std::string_view::npos) {
        offset_ = to_number(term);
        continue;
      }
      const bool pair = strip_suffix(term, ".64") || (!strip_suffix(term, ".U32") && wide);
      const unsigned index = d.register_index(term, pair ? 8 : 4);
      if (index != kNoRegister) terms_.emplace_back(index, pair);
    }
  }

  [[nodiscard]] Lanes<Wide> read(const Warp& warp) const {
    Lanes<Wide> sums = each_lane([&](unsigned) { return offset_; });
    const Wide kept = wide_ ? ~Wide{0} : 0xffffffff;
    for (const auto& [index, pair] : terms_) {
      const Lanes<Word>& low = warp.registers[index];
      const Lanes<Word>& high = warp.registers[pair ? index + 1 : index];
      const Wide used = pair ? ~Wide{0} : 0xffffffff;
      for (unsigned i = 0; i < kLanes; ++i) {
        sums[i] = (sums[i] + ((Wide{high[i]} << 32 | low[i]) & used)) & kept;
      }
    }
    return sums;
  }

 private:
  bool wide_;
  Wide offset_ = 0;
  std::vector<std::pair<unsigned, bool>> terms_;
};

// Such a parameter is const, so nothing stores to it.
std::byte* locate_parameter(const Launch& launch, Wide offset, unsigned bytes) {
  const Wide at = launch.kernel->listing.parameters_start + offset;
  if (at + bytes > launch.constants[0].size()) bad_access("an access past the parameters", offset);
  return const_cast<std::byte*>(&launch.constants[0][at]);
}

template <Space kSpace>
std::byte* locate(Warp& warp, unsigned lane, Wide address, unsigned bytes) {
  Block& block = *warp.block;
  if constexpr (kSpace == Space::kGeneric) {
    const auto offset = static_cast<Word>(address);
    if (address >> 32 == kSharedWindow) return locate<Space::kShared>(warp, lane, offset, bytes);
    if (address >> 32 == kLocalWindow) return locate<Space::kLocal>(warp, lane, offset, bytes);
    if (address >> 32 == kParameterWindow) return locate_parameter(block.launch, offset, bytes);
    return locate<Space::kGlobal>(warp, lane, address, bytes);
  } else if constexpr (kSpace == Space::kShared) {
    if (address < kReservedSharedBytes || address + bytes > block.shared.size()) {
      bad_access("an access outside shared memory", address);
    }
    return &block.shared[address];
  } else if constexpr (kSpace == Space::kLocal) {
    const std::size_t size = warp.stacks.size() / kLanes;
    if (address + bytes > size) bad_access("an access outside the stack", address);
    return &warp.stacks[lane * size + address];
  } else {
    std::span<std::byte>& memory = block.recent_memory;
    const auto offset = [&] { return address - reinterpret_cast<Wide>(memory.data()); };
    if (offset() >= memory.size()) memory = harness::device_memory_at(address);
    if (memory.empty()) bad_access("an access to host memory, or outside any allocation", address);
    if (offset() + bytes > memory.size()) bad_access("an access past an allocation", address);
    warp.last.global_lanes |= Mask{1} << lane;
    return &memory[offset()];
  }
}

// The operand that names memory.
template <Space kSpace>
class Memory {
 public:
  Memory(Decoder& d, unsigned bytes) : address_(d, d.next(), d.take("E")), bytes_(bytes) {
    if (d.take("STRONG")) {
      const bool stays_in_block = d.take("CTA") || d.take("SM");
      if (!stays_in_block && d.cost.traffic == Traffic::kLoad) d.cost.traffic = Traffic::kUncached;
    }
    d.ignore({"GPU", "SYS", "CONSTANT", "EF", "EL", "LU", "NA", "LTC64B", "LTC128B", "LTC256B"});
  }

  // Calls visit(lane, pointer) for the lanes in turn.
  template <class F>
  void access(Warp& warp, Mask on, F visit) const {
    warp.last.addresses = address_.read(warp);
    for_lanes(on, [&](unsigned lane) {
      const Wide address = warp.last.addresses[lane];
      if ((address & (bytes_ - 1)) != 0) bad_access("a misaligned access", address);
      visit(lane, locate<kSpace>(warp, lane, address, bytes_));
    });
  }

 private:
  Address address_;
  unsigned bytes_;
};

template <class T>
T load_as(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

void load_lane(Warp& warp, unsigned target, unsigned lane, const std::byte* from, Width width) {
  if (target == kNoRegister) return;
  if (width.bytes < 4) {
    const Word bits = width.bytes == 1 ? load_as<std::uint8_t>(from) : load_as<std::uint16_t>(from);
    warp.registers[target][lane] = (bits ^ width.sign) - width.sign;
  }
  for (unsigned i = 0; i < width.bytes / 4; ++i) {
    warp.registers[target + i][lane] = load_as<Word>(from + 4 * i);
  }
}

template <Space kSpace>
Execute load(Decoder& d) {
  const Width width(d);
  d.cost.traffic = Traffic::kLoad;
  if (kSpace == Space::kGlobal && width.bytes == 16) d.cost.memory_interval = 4;
  const unsigned target = d.register_index(d.next(), width.bytes);
  return [=, memory = Memory<kSpace>(d, width.bytes)](Warp& warp, Mask on) {
    memory.access(warp, on, [&](unsigned lane, const std::byte* from) {
      load_lane(warp, target, lane, from, width);
    });
  };
}

template <Space kSpace>
Execute store(Decoder& d) {
  const unsigned bytes = Width(d).bytes;
  const Memory<kSpace> memory(d, bytes);
  return [=, source = d.register_index(d.next(), bytes)](Warp& warp, Mask on) {
    memory.access(warp, on, [&](unsigned lane, std::byte* to) {
      for (unsigned at = 0; at < bytes; at += 4) {
        const Word word = source == kNoRegister ? 0 : warp.registers[source + at / 4][lane];
        bytes < 4 ? std::memcpy(to, &word, bytes) : std::memcpy(to + at, &word, 4);
      }
    });
  };
}

// LDSM and STSM move four matrices of eight 16-byte rows. Lane 8m + r has the address of row r of
// matrix m, and lane 4r + w has word w of that row in its register m.
template <bool kLoads>
Execute move_matrices(Decoder& d) {
  if (!d.take("16") || !d.take("M88") || !d.take("4"))
    throw Fault("an unknown or missing modifier");
  unsigned first = kLoads ? d.register_index(d.next(), 16) : 0;
  const Memory<Space::kShared> memory(d, 16);
  if (!kLoads) first = d.register_index(d.next(), 16);
  return [=](Warp& warp, Mask on) {
    if (on != kAllLanes) throw Fault("a matrix that only some lanes move");
    memory.access(warp, on, [&](unsigned lane, std::byte* row) {
      Word* words = &warp.registers[first + lane / 8][lane % 8 * 4];
      kLoads ? std::memcpy(words, row, 16) : std::memcpy(row, words, 16);
    });
  };
}

// As in c[0x0][R2+0x210].
Execute load_constant(Decoder& d) {
  const Width width(d);
  const unsigned target = d.register_index(d.next(), width.bytes);
  std::string_view text = d.next();
  strip_prefix(text, "c[");
  const Wide bank = to_number(cut(text, "]"));
  if (bank >= ConstantBanks{}.size()) throw Fault("an unknown bank of constants");
  return [=, address = Address(d, text, false)](Warp& warp, Mask on) {
    const std::vector<std::byte>& constants = warp.block->launch.constants[bank];
    const Lanes<Wide> offsets = address.read(warp);
    for_lanes(target < kUniformRegisters ? kAllLanes : on, [&](unsigned lane) {
      const Wide at = offsets[lane];
      if ((at & (width.bytes - 1)) != 0) bad_access("a misaligned access", at);
      if (at + width.bytes > constants.size()) bad_access("an access outside the constants", at);
      load_lane(warp, target, lane, &constants[at], width);
    });
  };
}

// What an atomic leaves in memory. Only compare-and-swap has a second operand.
template <class T>
using Update = T (*)(T old, T a, T b);

template <class T>
Update<T> atomic_update(Decoder& d) {
  if constexpr (std::is_same_v<T, Wide>) {
    if (d.take("RN") && d.take("ADD")) {  // of doubles
      return [](T old, T a, T) {
        return std::bit_cast<T>(std::bit_cast<double>(old) + std::bit_cast<double>(a));
      };
    }
  }
  return d.choose<Update<T>>({
      {"ADD", [](T old, T a, T) { return static_cast<T>(static_cast<Wide>(old) + a); }},
      {"MIN", [](T old, T a, T) { return std::min(old, a); }},
      {"MAX", [](T old, T a, T) { return std::max(old, a); }},
      {"AND", [](T old, T a, T) { return old & a; }},
      {"OR", [](T old, T a, T) { return old | a; }},
      {"XOR", [](T old, T a, T) { return old ^ a; }},
      {"EXCH", [](T, T a, T) { return a; }},
      {"INC", [](T old, T a, T) { return old >= a ? T{0} : old + 1; }},
      {"DEC", [](T old, T a, T) { return old == 0 || old > a ? a : old - 1; }},
  });
}

template <Space kSpace, class T>
Execute atomic_of(Decoder& d, bool has_result) {
  // ATOM's predicate says that the address was one that it can handle.
  const auto handled = d.optional_predicate();
  const auto target = has_result ? d.target<T>() : Target<T>{};
  const Memory<kSpace> memory(d, sizeof(T));
  // .CAST.SPIN gives whether it stored, in place of the old value.
  const bool gives_success = d.take("CAST") && d.take("SPIN");
  Update<T> update = nullptr;
  Source<T> first, second;
  if (gives_success || d.take("CAS")) {
    update = [](T old, T a, T b) { return old == a ? b : old; };
    first = d.source<T>();
    second = d.source<T>();
  } else if (d.take("POPC") && d.take("INC") && d.take("32")) {
    update = [](T old, T, T) { return old + 1; };
  } else {
    update = atomic_update<T>(d);
    first = d.source<T>();
  }
  return [=](Warp& warp, Mask on) {
    const Lanes<T> a = first.read(warp), b = second.read(warp);
    Lanes<T> olds{};
    memory.access(warp, on, [&](unsigned lane, std::byte* place) {
      olds[lane] = load_as<T>(place);
      const T value = update(olds[lane], a[lane], b[lane]);
      std::memcpy(place, &value, sizeof value);
    });
    handled.set(warp, on, kAllLanes);
    if (gives_success) olds = each_lane([&](unsigned lane) { return T{olds[lane] == a[lane]}; });
    target.write(warp, on, olds);
  };
}

template <Space kSpace, bool kHasResult = true>
Execute atomic(Decoder& d) {
  return d.choose<Execute (*)(Decoder&, bool)>({{"S32", atomic_of<kSpace, std::int32_t>},
                                                {"64", atomic_of<kSpace, Wide>},
                                                {"F64", atomic_of<kSpace, Wide>},
                                                {"S64", atomic_of<kSpace, std::int64_t>}},
                                               atomic_of<kSpace, Word>)(d, kHasResult);
}

// QSPC asks which space a generic address is in.
Execute query_space(Decoder& d) {
  const auto space =
      d.choose<Space>({{"G", Space::kGlobal}, {"S", Space::kShared}, {"L", Space::kLocal}});
  const auto target = d.target<bool>();
  d.expect("RZ");
  const auto is_in_space = [=](Wide address) {
    if (address >> 32 == kSharedWindow) return Word{space == Space::kShared};
    return Word{space == (address >> 32 == kLocalWindow ? Space::kLocal : Space::kGlobal)};
  };
  return lanewise(target, is_in_space, Address(d, d.next(), d.take("E")));
}

// Memory is always coherent here, so fences and cache control only take time.
Execute fence(Decoder& d) {
  d.ignore({"SC", "ALL"});
  if (d.choose<bool>({{"CTA", false}, {"GPU", true}, {"SYS", true}})) {
    d.cost.traffic = Traffic::kFence;
  }
  return [](Warp&, Mask) {};
}

Execute control_cache(Decoder& d) {
  if (d.take("IVALL")) {
    d.cost.traffic = Traffic::kInvalidate;
    return [](Warp&, Mask) {};
  }
  // A prefetch never faults. Only the first level of cache is modelled.
  const Mask modelled = d.choose<Mask>({{"PF1", kAllLanes}, {"PF2", 0}});
  return [=, address = Address(d, d.next(), d.take("E"))](Warp& warp, Mask on) {
    warp.last.addresses = address.read(warp);
    warp.last.global_lanes = on & modelled;
  };
}

}  // namespace

std::vector<Opcode> memory_opcodes() {
  return {
      {"LD", kCached, load<Space::kGeneric>},
      {"LDG", kCached, load<Space::kGlobal>},
      {"LDS", kShared, load<Space::kShared>},
      {"LDSM", kSharedMatrices, move_matrices<true>},
      {"STSM", kSharedMatrices, move_matrices<false>},
      {"LDL", kCached, load<Space::kLocal>},
      {"LDC", {Pipe::kControl, 1, 30}, load_constant},
      {"ST", kCached, store<Space::kGeneric>},
      {"STG", kCached, store<Space::kGlobal>},
      {"STS", kShared, store<Space::kShared>},
      {"STL", kCached, store<Space::kLocal>},
      {"ATOM", kGlobalAtomic, atomic<Space::kGeneric>},
      {"ATOMG", kGlobalAtomic, atomic<Space::kGlobal>},
      {"ATOMS", kSharedAtomic, atomic<Space::kShared>},
      {"RED", kGlobalAtomic, atomic<Space::kGeneric, false>},
      {"REDG", kGlobalAtomic, atomic<Space::kGlobal, false>},
      {"QSPC", kShared, query_space},
      {"MEMBAR", kCached, fence},
      {"CCTL", kCached, control_cache},
  };
}

}  // namespace sass
