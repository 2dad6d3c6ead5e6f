// Floating-point arithmetic and conversions, in the host's IEEE arithmetic.
#include <algorithm>
#include <cfenv>
#include <cmath>
#include <limits>

#include "decoder.h"

namespace sass {
namespace {

constexpr Cost kInteger{Pipe::kInteger, 2};
constexpr Cost kHalf{Pipe::kMultiplier, 2};
constexpr Cost kFloat{Pipe::kFloat, 1};
constexpr Cost kDouble{Pipe::kDouble, 2, 10};
constexpr Cost kSpecial{Pipe::kSpecial, 8, 20};

// Single precision has one NaN as a result.
float canonical(float x) { return std::isnan(x) ? std::bit_cast<float>(0x7fffffff) : x; }

template <class T>
T flushed(T x, T below = std::numeric_limits<T>::min()) {
  return std::fabs(x) < below ? std::copysign(T{0}, x) : x;
}

// With .FTZ, subnormal operands and results count as zeros.
struct Flush {
  explicit Flush(Decoder& d) : below(d.take("FTZ") ? std::numeric_limits<float>::min() : 0) {}
  float operator()(float x) const { return flushed(x, below); }

  float below;
};

// Runs an instruction in the rounding mode that it names.
Execute rounded(Decoder& d, Execute execute) {
  const int mode =
      d.choose<int>({{"RM", FE_DOWNWARD}, {"RP", FE_UPWARD}, {"RZ", FE_TOWARDZERO}}, FE_TONEAREST);
  if (mode == FE_TONEAREST) return execute;
  return [mode, execute = std::move(execute)](Warp& warp, Mask on) {
    std::fesetround(mode);
    execute(warp, on);
    std::fesetround(FE_TONEAREST);
  };
}

template <class... Floats, class F>
Execute single(Decoder& d, F function) {
  return rounded(d, d.apply([function, flush = Flush(d)](Floats... x) {
    return canonical(flush(function(flush(x)...)));
  }));
}

// FMUL can also scale by a power of two, before it rounds.
Execute multiply(Decoder& d) {
  const double scale = d.choose<double>(
      {{"D8", 0.125}, {"D4", 0.25}, {"D2", 0.5}, {"M2", 2}, {"M4", 4}, {"M8", 8}}, 1);
  if (scale == 1) return single<float, float>(d, std::multiplies{});
  return single<float, float>(d,
                              [=](float a, float b) { return static_cast<float>(scale * a * b); });
}

// Whether a minimum or maximum is its first operand. -0 is below 0, and a NaN loses to a number.
bool first_wins(float a, float b, bool least) {
  const auto rank = [](float x) {
    const auto bits = std::bit_cast<std::int32_t>(x);
    return bits ^ (bits >> 31 & 0x7fffffff);
  };
  if (std::isnan(a)) return false;
  return std::isnan(b) || (rank(a) < rank(b)) == least;
}

Execute min_or_max(Decoder& d) {
  return d.apply([flush = Flush(d), keeps_nan = d.take("NAN")](float a, float b, bool least) {
    const float chosen = flush(first_wins(a, b, least) ? a : b);
    return canonical(keeps_nan && std::isunordered(a, b) ? NAN : chosen);
  });
}

auto float_test(Decoder& d) {
  return [test = Comparison(d), flush = Flush(d)](float a, float b) {
    return test(flush(a), flush(b));
  };
}

// FSET.BF gives 1.0 or 0.0.
Execute compare_to_float(Decoder& d) {
  if (!d.take("BF") || !d.take("AND")) throw Fault("an unknown or missing modifier");
  return d.apply([test = float_test(d)](float a, float b, bool also) {
    return also && test(a, b) != 0 ? 1.0F : 0.0F;
  });
}

// FCHK says whether a division needs its slow path, which is right for any operands. The bounds are
// not documented; these keep every step of the fast path among the normal numbers.
Execute check_division(Decoder& d) {
  const auto target = d.target<bool>();
  const std::array in{d.source<float>(), d.source<float>()};
  const auto is_hard = [](float dividend, float divisor) {
    const auto exponent = [](float x) {
      return (std::bit_cast<std::int32_t>(x) >> 23 & 255) - 127;
    };
    const int a = exponent(dividend), b = exponent(divisor);
    return Word{a <= -103 || a >= 128 || b <= -126 || b >= 125 || a - b <= -125 || a - b >= 127};
  };
  return lanewise(target, is_hard, in[0], in[1]);
}

// MUFU's estimates are not documented bit for bit, so these are the true values. The compiler's
// code refines either to the correctly rounded result. Only other projects' kernels use EX2.
Execute estimate(Decoder& d) {
  if (d.take("EX2"))
    return d.apply([](float x) { return canonical(flushed(std::exp2(flushed(x)))); });
  const auto [root, high_word] = d.choose<std::pair<bool, bool>>({{"RCP", {false, false}},
                                                                  {"RSQ", {true, false}},
                                                                  {"RCP64H", {false, true}},
                                                                  {"RSQ64H", {true, true}}});
  const auto function = [root = root](double x) { return 1 / (root ? std::sqrt(x) : x); };
  if (high_word) {
    return d.apply([=](float word) {
      const auto x = std::bit_cast<double>(Wide{std::bit_cast<Word>(word)} << 32);
      return static_cast<Word>(std::bit_cast<Wide>(flushed(function(flushed(x)))) >> 32);
    });
  }
  return d.apply(
      [=](float x) { return canonical(flushed(static_cast<float>(function(flushed(x))))); });
}

// F2F names the result's type first.
Execute change_precision(Decoder& d) {
  const bool widens = d.precedes("F64", "F32");
  if (!d.take("F32") || !d.take("F64")) throw Fault("an unknown or missing modifier");
  if (widens) return d.apply([](float x) { return double{x}; });
  return rounded(d, d.apply([](double x) { return canonical(static_cast<float>(x)); }));
}

using Round = double (*)(double);

Round integer_rounding(Decoder& d) {
  return d.choose<Round>({{"TRUNC", [](double x) { return std::trunc(x); }},
                          {"FLOOR", [](double x) { return std::floor(x); }},
                          {"CEIL", [](double x) { return std::ceil(x); }}},
                         [](double x) { return std::nearbyint(x); });
}

Execute round_to_whole(Decoder& d) {
  const Round round = integer_rounding(d);
  if (d.take("F64")) return d.apply([=](double x) { return round(x); });
  return single<float>(d, [=](float x) { return static_cast<float>(round(x)); });
}

// It saturates. A NaN gives 0 from float to 32 bits, and otherwise the top bit alone.
template <class Integer>
Execute to_integer_of(Decoder& d) {
  using Limits = std::numeric_limits<Integer>;
  const auto convert = [round = integer_rounding(d)](double x, Integer for_nan) {
    if (std::isnan(x)) return for_nan;
    x = round(x);
    if (x >= static_cast<double>(Limits::max())) return Limits::max();
    return x <= static_cast<double>(Limits::min()) ? Limits::min() : static_cast<Integer>(x);
  };
  constexpr auto kTopBit = static_cast<Integer>(Wide{1} << (8 * sizeof(Integer) - 1));
  if (d.take("F64")) return d.apply([=](double x) { return convert(x, kTopBit); });
  const Integer for_nan = d.take("NTZ") ? 0 : kTopBit;
  return d.apply([=, flush = Flush(d)](float x) { return convert(flush(x), for_nan); });
}

Execute to_integer(Decoder& d) {
  if (d.take("U64")) return to_integer_of<Wide>(d);
  if (d.take("S64")) return to_integer_of<std::int64_t>(d);
  return d.take("U32") ? to_integer_of<Word>(d) : to_integer_of<std::int32_t>(d);
}

template <class Float, class Integer>
Execute convert_integer(Decoder& d) {
  if constexpr (sizeof(Integer) >= sizeof(Word)) {
    return d.apply([](Integer x) { return static_cast<Float>(x); });
  } else {
    const auto target = d.target<Float>();
    const auto function = [shift = 8 * d.take_byte_selector()](Word x) {
      return static_cast<Float>(static_cast<Integer>(x >> shift));
    };
    return lanewise(target, function, d.source<Word>());
  }
}

template <class Float>
Execute from_integer_to(Decoder& d) {
  d.ignore({"S32"});
  return d.choose<Execute (*)(Decoder&)>({{"U8", convert_integer<Float, std::uint8_t>},
                                          {"S8", convert_integer<Float, std::int8_t>},
                                          {"U16", convert_integer<Float, std::uint16_t>},
                                          {"S16", convert_integer<Float, std::int16_t>},
                                          {"U32", convert_integer<Float, Word>},
                                          {"U64", convert_integer<Float, Wide>},
                                          {"S64", convert_integer<Float, std::int64_t>}},
                                         convert_integer<Float, std::int32_t>)(d);
}

Execute from_integer(Decoder& d) {
  d.ignore({"F32"});
  return rounded(d, d.take("F64") ? from_integer_to<double>(d) : from_integer_to<float>(d));
}

// The format of the two halves of a register: fp16, or with .BF16_V2 bf16.
struct HalfFormat {
  explicit HalfFormat(Decoder& d) : brain(d.take("BF16_V2")) {}

  // The value of the low half.
  float operator()(Word bits) const {
    const Word magnitude = (bits & 0x7fff) << 13;
    const float scaled = std::bit_cast<float>(magnitude) * 0x1p112F;
    const Word wide =
        magnitude >= 0x0f800000 ? magnitude | 0x70000000 : std::bit_cast<Word>(scaled);
    return std::bit_cast<float>(brain ? bits << 16 : wide | (bits & 0x8000) << 16);
  }

  bool brain;
};

// A pair of halves, of which one may stand in for both.
struct Halves {
  explicit Halves(Decoder& d)
      : high_shift(d.take_suffix(".H0_H0") ? 0 : 16), low_shift(d.take_suffix(".H1_H1") ? 16 : 0) {
    // As a float it has the high half's sign changed. The low half's follows.
    const auto pair = d.source<float>();
    source = {pair.index, pair.immediate, pair.keep & (pair.keep >> 16 | 0xffff0000),
              pair.flip | pair.flip >> 16};
  }

  [[nodiscard]] Lanes<Word> read(const Warp& warp) const {
    const Lanes<Word> words = source.read(warp);
    return each_lane([&](unsigned i) {
      return words[i] >> high_shift << 16 | (words[i] >> low_shift & 0xffff);
    });
  }

  Word high_shift, low_shift;
  Source<Word> source;
};

// An instruction whose result is function(a, b, predicate) for each half.
template <class F>
Execute for_both_halves(Decoder& d, F function) {
  const auto target = d.target<Word>();
  const std::array in{Halves(d), Halves(d)};
  const auto both = [=](Word a, Word b, bool p) {
    return function(a >> 16, b >> 16, p) << 16 | function(a & 0xffff, b & 0xffff, p);
  };
  return lanewise(target, both, in[0], in[1], d.source<bool>());
}

auto half_extreme(Decoder& d) {
  return [value = HalfFormat(d), keeps_nan = d.take("NAN")](Word a, Word b, bool least) {
    const float x = value(a), y = value(b);
    const bool is_nan = keeps_nan ? std::isunordered(x, y) : std::isnan(x) && std::isnan(y);
    const Word chosen = first_wins(x, y, least) ? a : b;
    return is_nan ? Word{0x7fff} : chosen;
  };
}

Execute half_extreme_of_three(Decoder& d) {
  const auto target = d.target<Word>();
  const std::array in{Halves(d), Halves(d), Halves(d)};
  const auto both = [extreme = half_extreme(d)](Word a, Word b, Word c, bool least) {
    const auto half = [&](Word shift) {
      const Word first = extreme(a >> shift & 0xffff, b >> shift & 0xffff, least);
      return extreme(first, c >> shift & 0xffff, least) << shift;
    };
    return half(16) | half(0);
  };
  return lanewise(target, both, in[0], in[1], in[2], d.source<bool>());
}

// HSET2 gives a mask, or with .BF 1.0.
Execute half_compare_to_mask(Decoder& d) {
  if (!d.take("AND")) throw Fault("an unknown or missing modifier");
  const HalfFormat value(d);
  const Word one = value.brain ? 0x3f80 : 0x3c00;
  const Word yes = d.take("BF") ? one : 0xffff;
  return for_both_halves(d, [=, test = Comparison(d)](Word a, Word b, bool also) {
    return also && test(value(a), value(b)) != 0 ? yes : 0;
  });
}

// HSETP2 sets a predicate for each half.
Execute half_compare(Decoder& d) {
  const std::array targets{d.target<bool>(), d.target<bool>()};
  const std::array in{Halves(d), Halves(d)};
  return [=, value = HalfFormat(d), test = Comparison(d), join = Junction(d)](Warp& warp, Mask on) {
    const Lanes<Word> a = in[0].read(warp), b = in[1].read(warp);
    const auto outcome = [&](Word shift) {
      return join(warp, lanes_not_zero(each_lane([&](unsigned lane) {
                    return test(value(a[lane] >> shift), value(b[lane] >> shift));
                  })));
    };
    const Mask low = outcome(0), high = outcome(16);
    targets[0].set(warp, on, low);
    targets[1].set(warp, on, high);
  };
}

// The compiler widens a half as -0 + x. The kernels do no other arithmetic in half precision.
Execute widen_half(Decoder& d) {
  if (!d.take("F32")) throw Fault("an unknown or missing modifier");
  const auto target = d.target<float>();
  d.expect("-RZ");
  const auto function = [value = HalfFormat(d)](Word x) { return canonical(value(x)); };
  return lanewise(target, function, Halves(d));
}

// F2FP rounds two floats to the nearest halves. The first goes in the high half.
Execute pack_halves(Decoder& d) {
  const bool brain = d.choose<bool>({{"BF16", true}, {"F16", false}});
  if (!d.take("F32") || !d.take("PACK_AB")) throw Fault("an unknown or missing modifier");
  const auto narrow = [digits = brain ? 7 : 10, least = brain ? -126 : -14](float x) -> Word {
    if (std::isnan(x)) return 0x7fff;
    const Word sign = std::signbit(x) ? 0x8000 : 0;
    const Word infinity = 0x7fffU >> digits << digits;
    if (std::isinf(x)) return sign | infinity;
    const int exponent = x == 0 ? least : std::max(std::ilogb(x), least);
    const auto steps =
        static_cast<Word>(std::nearbyint(std::ldexp(std::fabs(double{x}), digits - exponent)));
    return sign | std::min((static_cast<Word>(exponent - least) << digits) + steps, infinity);
  };
  return d.apply([=](float high, float low) { return narrow(high) << 16 | narrow(low); });
}

// It loads a constant as -0 * 0 + x, to use an idle pipe.
Execute load_halves(Decoder& d) {
  d.ignore({"MMA"});
  const auto target = d.target<Word>();
  d.expect("-RZ");
  d.expect("RZ");
  return lanewise(target, [](Word x) { return x; }, Halves(d));
}

}  // namespace

std::vector<Opcode> float_opcodes() {
  return {
      {"FADD", kFloat, [](Decoder& d) { return single<float, float>(d, std::plus{}); }},
      {"FMUL", kFloat, multiply},
      {"FFMA", kFloat,
       [](Decoder& d) {
         return single<float, float, float>(d, [](auto... x) { return std::fma(x...); });
       }},
      {"FSEL", kInteger,
       [](Decoder& d) { return d.apply([](float a, float b, bool p) { return p ? a : b; }); }},
      {"FMNMX", kInteger, min_or_max},
      {"FSETP", kInteger, [](Decoder& d) { return set_predicates<float>(d, float_test(d)); }},
      {"FSET", kInteger, compare_to_float},
      {"FCHK", kSpecial, check_division},
      {"MUFU", kSpecial, estimate},
      {"DADD", kDouble,
       [](Decoder& d) { return rounded(d, d.apply([](double a, double b) { return a + b; })); }},
      {"DMUL", kDouble,
       [](Decoder& d) { return rounded(d, d.apply([](double a, double b) { return a * b; })); }},
      {"DFMA", kDouble,
       [](Decoder& d) {
         return rounded(d, d.apply([](double a, double b, double c) { return std::fma(a, b, c); }));
       }},
      {"DSETP",
       {Pipe::kDouble, 2, 12},
       [](Decoder& d) { return set_predicates<double>(d, Comparison(d)); }},
      {"F2F", kSpecial, change_precision},
      {"FRND", kSpecial, round_to_whole},
      {"F2FP", kInteger, pack_halves},
      {"F2I", kSpecial, to_integer},
      {"I2F", kSpecial, from_integer},
      {"I2FP", kInteger, from_integer},
      {"HMNMX2", kInteger, [](Decoder& d) { return for_both_halves(d, half_extreme(d)); }},
      {"VHMNMX", kInteger, half_extreme_of_three},
      {"HSET2", kInteger, half_compare_to_mask},
      {"HSETP2", kInteger, half_compare},
      {"HADD2", kHalf, widen_half},
      {"HFMA2", kHalf, load_halves},
  };
}

}  // namespace sass
