// The instructions that nvcc makes of probes.cu give what CUDA defines, on edge and random values.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "fixture.h"

namespace sass {
namespace {

using std::bit_cast;

constexpr Shape kGrid{{8, 4, 1}, {64, 1, 1}};
constexpr std::size_t kThreads = 2048;

struct Inputs {
  Inputs() {
    // In their low halves, low words or all bits: zeros, ones, subnormals, infinities and NaNs.
    const std::vector<Wide> edges = {0,
                                     1,
                                     2,
                                     0x80000000,
                                     0x7fffffff,
                                     0xffffffff,
                                     0x3f800000,
                                     0xbf000000,
                                     0x40200000,
                                     0x007fffff,
                                     0x7f7fffff,
                                     0x7f800000,
                                     0xff800000,
                                     0x4f000000,
                                     0x7c00fc00,
                                     0x7e000001,
                                     0x00008000,
                                     0x100000000,
                                     0x8000000000000000,
                                     0x7ff0000000000000,
                                     0x7fefffffffffffff,
                                     0x3ff0000000000001,
                                     0x000fffffffffffff,
                                     0xffffffffffffffff};
    for (const Wide x : edges) {
      xs.insert(xs.end(), edges.size(), x);
      ys.insert(ys.end(), edges.begin(), edges.end());
    }
    std::mt19937_64 random;
    while (xs.size() < kThreads) {
      xs.push_back(random());
      ys.push_back(random() >> random() % 2 * 24);
    }
  }

  std::vector<Wide> xs, ys;
};

// One thread's view of them.
struct Thread {
  Thread(const Inputs& inputs, std::size_t index)
      : all(inputs),
        i(index),
        x(all.xs[i]),
        y(all.ys[i]),
        a(static_cast<Word>(x)),
        b(static_cast<Word>(y)) {}

  // The thread at `place` in this one's group of `size`.
  [[nodiscard]] Thread peer(std::size_t size, std::size_t place) const {
    return {all, i - i % size + place};
  }

  template <class T, class F>
  [[nodiscard]] T fold(std::size_t size, T total, F add) const {
    for (std::size_t place = 0; place < size; ++place) total = add(total, peer(size, place));
    return total;
  }

  const Inputs& all;
  std::size_t i;
  Wide x, y;
  Word a, b;
};

Wide float_bits(float x) { return std::isnan(x) ? 0x7fffffff : bit_cast<Word>(x); }

float half_value(Word bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const auto fraction = static_cast<float>(bits & 1023);
  float size =
      exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? INFINITY : NAN;
  return (bits & 0x8000) != 0 ? -size : size;
}

float bfloat_value(Word bits) { return bit_cast<float>(bits << 16); }

template <class F>
Word per_half(Word a, Word b, F function) {
  return static_cast<Word>(function(a >> 16, b >> 16)) << 16 | function(a & 0xffff, b & 0xffff);
}

// With -0 below 0.
bool is_below(float a, float b) { return a < b || (a == b && std::signbit(a)); }

Word half_maximum(Word a, Word b) {
  if (std::isunordered(half_value(a), half_value(b))) return 0x7fff;
  return is_below(half_value(a), half_value(b)) ? b : a;
}

Word bfloat_extreme(Word a, Word b, bool least) {
  const float x = bfloat_value(a), y = bfloat_value(b);
  if (std::isnan(x)) return std::isnan(y) ? 0x7fff : b;
  return std::isnan(y) || is_below(x, y) == least ? a : b;
}

struct Probe {
  std::string name;
  Wide (*expected)(const Thread&);
  bool is_double = false;  // whose NaNs are all alike
};

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define GIVES(...) [](const Thread& t) -> Wide { return __VA_ARGS__; }

std::vector<Probe> integer_probes() {
  return {
      {"wide_arithmetic", GIVES(t.x * t.y - Wide(__uint128_t{t.x} * t.y >> 64) + (t.x ^ 5) - t.y)},
      {"wide_division", GIVES(t.x / (t.y | 1) + t.a % (t.b | 1))},
      {"wide_shifts", GIVES((t.x << t.b % 64) ^ (t.x >> t.b % 61) ^ Wide(Long(t.x) >> t.b % 59))},
      {"wide_order", GIVES((t.x < t.y) + 2 * (Long(t.x) >= Long(t.y)) + 4 * (t.x == t.y))},
      {"any_bit", GIVES((t.a & t.b & 0x101) != 0 || t.x < t.y ? t.a : ~t.b)},
      {"bit_counts",
       GIVES(std::popcount(t.a) + 64 * std::countl_zero(t.x) + 8192 * __builtin_ffs(Int(t.b)))},
      {"bit_fields", GIVES((t.a & ((1U << t.b % 32) - 1)) + Word(Int(t.b << 20) >> 20))},
      {"byte_permutation",
       [](const Thread& t) {
         const Wide bytes = Wide{t.b} << 32 | t.a;
         Wide result = 0;
         for (int i = 0; i < 4; ++i)
           result |= (bytes >> 8 * (t.y >> (32 + 4 * i) & 7) & 255) << 8 * i;
         return result;
       }},
      {"maximum_and_zero", GIVES(Word(std::max({Int(t.a), Int(t.b), 0})))},
      {"matrices",
       [](const Thread& t) {
         // Row l of memory was stored as row r of matrix m, where 8m + r is 31 - l.
         const auto stored = [&](std::size_t row, std::size_t word) -> Word {
           const Thread from = t.peer(32, (31 - row) % 8 * 4 + word);
           return std::array{from.a, from.b, from.a + 1, from.b + 1}[(31 - row) / 8];
         };
         const std::size_t lane = t.i % 32;
         return Wide{stored(lane, 1)} << 32 |
                (stored(lane / 4, lane % 4) + 3 * stored(24 + lane / 4, lane % 4));
       }},
      {"packed_extremes",
       GIVES(per_half(t.a, t.b, [](Word a, Word b) { return std::max(a, b); }) ^
             per_half(t.a, ~t.b, [](Word a, Word b) { return short(a) < short(b) ? a : b; }))},
  };
}

std::vector<Probe> float_probes() {
  return {
      {"float_division", GIVES(float_bits(bit_cast<float>(t.a) / bit_cast<float>(t.b)))},
      {"power_of_two", GIVES(float_bits(std::ldexp(1.0F, Int(t.a) % 100)))},
      {"double_atomic", GIVES(bit_cast<Wide>(t.a * 0.5 + t.b))},
      {"float_root", GIVES(float_bits(std::sqrt(bit_cast<float>(t.a))))},
      {"double_division", GIVES(bit_cast<Wide>(bit_cast<double>(t.x) / bit_cast<double>(t.y))),
       true},
      {"double_root", GIVES(bit_cast<Wide>(std::sqrt(bit_cast<double>(t.x)))), true},
      {"float_maximum",
       [](const Thread& t) {
         const auto a = bit_cast<float>(t.a), b = bit_cast<float>(t.b);
         return float_bits(std::isnan(a) || is_below(a, b) ? b : a);
       }},
      {"float_floor", GIVES(float_bits(std::floor(bit_cast<float>(t.a))))},
      {"float_to_int",
       [](const Thread& t) -> Wide {
         const double whole = std::rint(double{bit_cast<float>(t.a)});
         return std::isnan(whole) ? 0 : Word(Int(std::clamp(whole, -0x1p31, 0x1p31 - 1)));
       }},
      {"ints_to_float", GIVES(float_bits(float(t.a) + float(short(t.b)) + float(Long(t.x))))},
      {"high_half_to_float", GIVES(float_bits(half_value(t.a >> 16)))},
      {"half_maximum", GIVES(per_half(t.a, t.b, half_maximum))},
      {"half_maximum_of_three",
       GIVES(per_half(per_half(t.a, t.b, half_maximum), Word(t.x >> 32), half_maximum))},
      {"bfloat_minimum",
       GIVES(per_half(t.a, t.b, [](Word a, Word b) { return bfloat_extreme(a, b, true); }))},
      {"bfloat_clamp", GIVES(per_half(t.a, 0x3fc0c040,
                                      [](Word a, Word b) { return bfloat_extreme(a, b, false); }))},
      {"half_order",
       GIVES(per_half(t.a, t.b,
                      [](Word a, Word b) { return half_value(a) > half_value(b) ? 0xffffU : 0; }) +
             2 * std::isnan(bfloat_value(t.a >> 16)))},
  };
}

std::vector<Probe> control_probes() {
  return {
      {"divergent_call",
       [](const Thread& t) {
         Wide steps = 0;
         for (Wide n = t.b % 1000; t.a % 3 == 0 && n > 1; ++steps)
           n = n % 2 == 0 ? n / 2 : 3 * n + 1;
         return steps;
       }},
      {"address_spaces", GIVES((t.a + t.b % 4) ^ t.b ^ Word(t.x >> 32))},
      {"jump_table", GIVES(std::array<Wide, 3>{Wide{3} * t.b, t.b, 7}[t.a % 3])},
      {"constant_table", GIVES(Word(std::array{-1, 2, -3, 4}[t.a % 4] + std::int8_t(t.y >> 8)))},
      {"shuffles",
       [](const Thread& t) -> Wide {
         const Word down = t.i % 32 < 29 ? t.peer(32, t.i % 32 + 3).a : t.a;
         const Word up = t.i % 8 >= 2 ? t.peer(8, t.i % 8 - 2).b : t.b;
         return down ^ up ^ (t.peer(16, 5).a + t.peer(16, 5).b);
       }},
      {"warp_reductions",
       GIVES(t.fold(32, 0U, [](Word sum, Thread p) { return sum + p.a; }) ^
             t.fold(32, INT32_MAX, [](Int least, Thread p) { return std::min(least, Int(p.a)); }) ^
             t.fold(32, 0U, [](Word most, Thread p) { return std::max(most, p.b); }))},
      {"warp_votes",
       GIVES(
           t.fold(32, 0U, [](Word mask, Thread p) { return mask | Word{p.a < p.b} << p.i % 32; }) +
           t.fold(32, false, [](bool any, Thread p) { return any || p.a == p.b; }) +
           2 * t.fold(32, true, [](bool all, Thread p) { return all && p.a != 0; }))},
      {"block_votes",
       GIVES(t.fold(64, 0, [](int count, Thread p) { return count + (p.a < p.b); }) +
             256 * t.fold(64, false, [](bool any, Thread p) { return any || p.a == p.b; }) +
             512 * t.fold(64, true, [](bool all, Thread p) { return all && p.a != 0; }))},
  };
}

class Opcodes : public ProbeTest {
 protected:
  void check(const std::vector<Probe>& probes) {
    for (const Probe& probe : probes) {
      ASSERT_EQ("", run(probe.name, kGrid, lent(inputs.xs), lent(inputs.ys), lent(results)));
      for (std::size_t i = 0; i < kThreads; ++i) {
        const Wide expected = probe.expected({inputs, i});
        const bool both_nan = probe.is_double && std::isnan(bit_cast<double>(expected)) &&
                              std::isnan(bit_cast<double>(results[i]));
        if (results[i] == expected || both_nan) continue;
        ADD_FAILURE() << (std::ostringstream()
                          << probe.name << std::hex << " of " << inputs.xs[i] << " and "
                          << inputs.ys[i] << " gave " << results[i] << ", not " << expected)
                             .str();
        break;
      }
    }
  }

  Inputs inputs;
  std::vector<Wide> results = std::vector<Wide>(kThreads);
};

TEST_F(Opcodes, IntegerArithmeticIsRight) { check(integer_probes()); }
TEST_F(Opcodes, FloatArithmeticIsRight) { check(float_probes()); }
TEST_F(Opcodes, BranchesLoadsAndCollectivesAreRight) { check(control_probes()); }

TEST_F(Opcodes, TheLastBlockToFinishSeesEveryAtomic) {
  harness::settings().order = harness::Order::kShuffled;
  ASSERT_EQ("", run("last_block_merges", kGrid, lent(inputs.xs), nullptr, lent(results)));
  const Wide sum = std::accumulate(inputs.xs.begin(), inputs.xs.end(), Wide{0});
  const Wide most = std::ranges::max(inputs.xs);
  results.resize(5);
  EXPECT_THAT(results, testing::ElementsAre(0, most, 0, sum, most));
}

}  // namespace
}  // namespace sass
