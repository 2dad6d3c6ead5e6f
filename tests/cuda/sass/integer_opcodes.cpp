// Integer arithmetic, logic and moves.
#include <algorithm>

#include "decoder.h"

namespace sass {
namespace {

constexpr Cost kInteger{Pipe::kInteger, 2};
constexpr Cost kMultiplier{Pipe::kMultiplier, 2};
constexpr Cost kSpecial{Pipe::kSpecial, 8, 20};

Wide join(Word high, Word low) { return Wide{high} << 32 | low; }

// Flipping this bit lets an unsigned comparison serve for signed numbers.
Word sign_unless_unsigned(Decoder& d) { return d.take("U32") ? 0 : 0x80000000; }

// The carry that .X adds, which is otherwise !PT.
Source<bool> carry_in(Decoder& d, bool extended) {
  return extended ? d.source<bool>() : Source<bool>{{kTrue, true}};
}

// A term of a sum that has a carry. -x is ~x + 1, which for 0 carries by itself.
struct Term {
  Source<Word> source;

  [[nodiscard]] Lanes<Wide> read(const Warp& warp) const {
    Source<Word> inverted = source;
    inverted.increment = 0;
    const Lanes<Word> words = inverted.read(warp);
    return each_lane([&](unsigned lane) { return Wide{words[lane]} + source.increment; });
  }
};

// The low word of a sum, and a predicate for each of the carries that it can have.
struct Sum {
  explicit Sum(Decoder& d)
      : low(d.target<Word>()), carries{d.optional_predicate(), d.optional_predicate()} {}

  void write(Warp& warp, Mask on, const Lanes<Wide>& sums) const {
    low.write(warp, on, each_lane([&](unsigned lane) { return static_cast<Word>(sums[lane]); }));
    for (unsigned i = 0; i < carries.size(); ++i) {
      if (carries[i].index == kTrue) continue;
      carries[i].write(warp, on, each_lane([&](unsigned lane) { return sums[lane] >> (32 + i); }));
    }
  }

  Target<Word> low;
  std::array<Target<bool>, 2> carries;
};

Execute add_three(Decoder& d) {
  const bool extended = d.take("X");
  const Sum sum(d);
  const std::array terms{d.source<Word>(), d.source<Word>(), d.source<Word>()};
  const std::array carries{carry_in(d, extended), carry_in(d, extended)};
  const auto add = [](auto... values) { return (values + ...); };
  if (!extended && sum.carries[0].index == kTrue && sum.carries[1].index == kTrue) {
    return lanewise(sum.low, add, terms[0], terms[1], terms[2]);
  }
  return lanewise(sum, add, Term{terms[0]}, Term{terms[1]}, Term{terms[2]}, carries[0], carries[1]);
}

// LEA: (a << shift) + b. With .HI, the shifted value is the high word of a pair.
Execute shift_and_add(Decoder& d) {
  const bool high = d.take("HI");
  const bool sign_extends = d.take("SX32");
  const Sum sum(d);
  const auto a = d.source<Word>();
  const Term b{d.source<Word>()};
  const auto upper = high && !sign_extends ? d.source<Word>() : Source<Word>{};
  const Word shift = d.immediate();
  // A negated pair would need a carry from its low word.
  if (a.increment != 0 && (high || sum.carries[0].index != kTrue)) {
    throw Fault("an unknown use of a negated operand");
  }
  const auto function = [=](Word low, Word top, Wide term, Word carry) {
    const Wide shifted = join(sign_extends ? -(low >> 31) : top, low) << shift;
    return (high ? shifted >> 32 : shifted & 0xffffffff) + term + carry;
  };
  return lanewise(sum, function, a, upper, b, carry_in(d, d.take("X")));
}

// IMAD.WIDE and IMAD.HI: a 64-bit product, plus a pair.
Execute multiply_wide(Decoder& d, bool high) {
  d.cost.interval = 4;
  const bool is_signed = !d.take("U32");
  const auto word = high ? d.target<Word>() : Target<Word>{};
  const auto pair = high ? Target<Wide>{} : d.target<Wide>();
  const auto carry_out = d.optional_predicate();
  const std::array factors{d.source<Word>(), d.source<Word>()};
  const auto addend = d.source<Wide>();
  const auto carry = carry_in(d, d.take("X"));
  if (addend.increment != 0 && carry_out.index != kTrue) {
    throw Fault("an unknown use of a negated operand");
  }
  return [=](Warp& warp, Mask on) {
    const Lanes<Word> a = factors[0].read(warp), b = factors[1].read(warp), x = carry.read(warp);
    const Lanes<Wide> c = addend.read(warp);
    const Lanes<Wide> sums = each_lane([&](unsigned lane) {
      const Long with_signs = Long{static_cast<Int>(a[lane])} * static_cast<Int>(b[lane]);
      const Wide product = is_signed ? static_cast<Wide>(with_signs) : Wide{a[lane]} * b[lane];
      return product + c[lane] + x[lane];
    });
    pair.write(warp, on, sums);
    word.write(warp, on, each_lane([&](unsigned i) { return static_cast<Word>(sums[i] >> 32); }));
    carry_out.write(warp, on, each_lane([&](unsigned i) { return Word{sums[i] < c[i]}; }));
  };
}

Execute multiply_add(Decoder& d) {
  if (d.take("WIDE")) return multiply_wide(d, false);
  if (d.take("HI")) return multiply_wide(d, true);
  d.ignore({"MOV", "SHL", "IADD", "U32"});  // they only say what the operands amount to
  if (d.take("X")) return d.apply([](Word a, Word b, Word c, bool x) { return a * b + c + x; });
  return d.apply([](Word a, Word b, Word c) { return a * b + c; });
}

// Each bit of the result is the bit of `table` that the bits of a, b and c select.
Word look_up(Word table, Word a, Word b, Word c) {
  const auto select = [](Word by, Word one, Word zero) { return (by & one) | (~by & zero); };
  const auto by_c = [&](int at) { return select(c, -(table >> (at + 1) & 1), -(table >> at & 1)); };
  return select(a, select(b, by_c(6), by_c(4)), select(b, by_c(2), by_c(0)));
}

// LOP3 can also set a predicate where its result is not zero, or another predicate holds.
struct WordAndNotZero {
  Target<bool> not_zero;
  Target<Word> word;
  Predicate otherwise = {};

  void write(Warp& warp, Mask on, const Lanes<Word>& values) const {
    if (not_zero.index != kTrue) {
      not_zero.set(warp, on, lanes_not_zero(values) | warp.holds(otherwise));
    }
    word.write(warp, on, values);
  }
};

Execute logic(Decoder& d) {
  d.ignore({"LUT"});
  WordAndNotZero target{d.optional_predicate(), d.target<Word>()};
  const std::array in{d.source<Word>(), d.source<Word>(), d.source<Word>()};
  const auto function = [table = d.immediate()](Word a, Word b, Word c) {
    return look_up(table, a, b, c);
  };
  target.otherwise = d.source<bool>();
  return lanewise(target, function, in[0], in[1], in[2]);
}

Execute predicate_logic(Decoder& d) {
  d.ignore({"LUT"});
  const std::array targets{d.target<bool>(), d.target<bool>()};
  // A register in place of a predicate stands for its sign.
  const auto input = [&] {
    return d.take_suffix(".SIGN") ? std::pair{Source<bool>{{kTrue, true}}, d.source<Word>()}
                                  : std::pair{d.source<bool>(), Source<Word>{}};
  };
  const std::array in{input(), input(), input()};
  const std::array tables{d.immediate(), d.immediate()};
  return [=](Warp& warp, Mask on) {
    const auto holds = [&](int i) {
      const Lanes<Word> words = in[i].second.read(warp);
      return warp.holds(in[i].first) |
             lanes_not_zero(each_lane([&](unsigned lane) { return words[lane] >> 31; }));
    };
    const Mask a = holds(0), b = holds(1), c = holds(2);
    for (int i = 0; i < 2; ++i) targets[i].set(warp, on, look_up(tables[i], a, b, c));
  };
}

// SHF shifts a pair, and gives one of its words.
Execute funnel_shift(Decoder& d) {
  const bool left = d.choose<bool>({{"L", true}, {"R", false}});
  const auto [width, is_signed] = d.choose<std::pair<Word, bool>>(
      {{"U32", {32, false}}, {"S32", {32, true}}, {"U64", {64, false}}, {"S64", {64, true}}});
  const Word wrap = d.take("W") ? width - 1 : ~Word{0};
  const Wide part = d.take("HI") ? 32 : 0;
  const Wide sign = is_signed ? 1 : 0;
  return d.apply([=, limit = width](Word low, Word amount, Word high) {
    const Wide shift = std::min(amount & wrap, limit);
    const Wide pair = join(high, low);
    const Wide fill = -(pair >> 63 & sign);
    // In two steps, since C++ cannot shift by 64.
    const Wide half = shift / 2, rest = shift - half;
    const Wide shifted = left ? pair << half << rest : ((pair ^ fill) >> half >> rest) ^ fill;
    return static_cast<Word>(shifted >> part);
  });
}

// Each 4 bits of the selector pick a byte of the pair, or that byte's sign.
Word permute(Word low, Word selector, Word high) {
  const auto pick = [&](int i) {
    const Word choice = selector >> 4 * i;
    const Word byte = ((choice & 4) != 0 ? high : low) >> 8 * (choice & 3) & 0xff;
    return ((choice & 8) != 0 ? (byte >> 7) * 0xff : byte) << 8 * i;
  };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// The lesser where `least` holds, and otherwise the greater.
Word extreme(Word a, Word b, bool least, Word sign) {
  return ((a ^ sign) < (b ^ sign)) == least ? a : b;
}

Execute min_or_max(Decoder& d) {
  if (const Word sign = d.take("S16x2") ? 0x8000 : 0; sign != 0 || d.take("U16x2")) {
    return d.apply([=](Word a, Word b, bool least) {
      return extreme(a >> 16, b >> 16, least, sign) << 16 |
             extreme(a & 0xffff, b & 0xffff, least, sign);
    });
  }
  const Word sign = sign_unless_unsigned(d);
  const Word zeroed = d.take("RELU") ? sign : 0;  // a result with this bit becomes 0
  return d.apply([=](Word a, Word b, bool least) {
    const Word chosen = extreme(a, b, least, sign);
    return (chosen & zeroed) != 0 ? 0 : chosen;
  });
}

Execute compare(Decoder& d) {
  const auto test = [comparison = Comparison(d), sign = sign_unless_unsigned(d)](Word a, Word b) {
    return comparison(a ^ sign, b ^ sign);
  };
  if (!d.take("EX")) return set_predicates<Word>(d, test);
  // The high words of a pair. Where they are equal, the low words' outcome stands.
  const std::array targets{d.target<bool>(), d.target<bool>()};
  const std::array in{d.source<Word>(), d.source<Word>()};
  const Outcome outcome{targets[0], targets[1], Junction(d)};
  const auto function = [=](Word a, Word b, Word low) { return a == b ? low : test(a, b); };
  return lanewise(outcome, function, in[0], in[1], d.source<bool>());
}

// FLO: the place of the highest bit that differs from the sign, or with .SH its distance from 31.
Execute find_leading_one(Decoder& d) {
  const Word sign = sign_unless_unsigned(d);
  return d.apply([sign, from_top = d.take("SH")](Word a) {
    const auto zeros = static_cast<Word>(std::countl_zero((a & sign) != 0 ? ~a : a));
    if (zeros == 32) return ~Word{0};
    return from_top ? zeros : 31 - zeros;
  });
}

Word reverse_bits(Word a) {
  Word reversed = 0;
  for (int i = 0; i < 32; ++i) reversed |= (a >> i & 1) << (31 - i);
  return reversed;
}

// SGXT keeps the low bits, and extends them with their sign or with zeros.
Execute extend(Decoder& d) {
  return d.apply([is_signed = !d.take("U32")](Word a, Word bits) {
    if (bits >= 32) return a;
    const Word sign = is_signed ? Word{1} << bits >> 1 : 0;
    return ((a & ((Word{1} << bits) - 1)) ^ sign) - sign;
  });
}

Word ones_below(Wide bits) { return bits >= 32 ? ~Word{0} : (Word{1} << bits) - 1; }

// P2R and R2P move the predicates that a mask names to and from a byte of a register.
Execute save_predicates(Decoder& d) {
  const Word shift = d.choose<Word>({{"B1", 8}, {"B2", 16}, {"B3", 24}}, 0);
  const auto target = d.target<Word>();
  d.expect("PR");
  const auto rest = d.source<Word>();
  return [=, chosen = d.immediate() & 0x7f](Warp& warp, Mask on) {
    Lanes<Word> words = rest.read(warp);
    for_lanes(chosen, [&](unsigned p) {
      const Word bit = Word{1} << (p + shift);
      for (unsigned i = 0; i < kLanes; ++i) {
        words[i] = has_lane(warp.predicates[p], i) ? words[i] | bit : words[i] & ~bit;
      }
    });
    target.write(warp, on, words);
  };
}

Execute restore_predicates(Decoder& d) {
  d.expect("PR");
  const Word shift = 8 * d.take_byte_selector();
  const auto source = d.source<Word>();
  return [=, chosen = d.immediate() & 0x7f](Warp& warp, Mask on) {
    const Lanes<Word> words = source.read(warp);
    for_lanes(chosen, [&](unsigned p) {
      const auto bit = [&](unsigned lane) { return words[lane] >> (p + shift) & 1; };
      Target<bool>{p}.write(warp, on, each_lane(bit));
    });
  };
}

}  // namespace

std::vector<Opcode> integer_opcodes() {
  return {
      {"MOV", kInteger, [](Decoder& d) { return d.apply([](Word a) { return a; }); }},
      {"SEL", kInteger,
       [](Decoder& d) { return d.apply([](Word a, Word b, bool p) { return p ? a : b; }); }},
      {"IADD3", kInteger, add_three},
      {"VIADD", kMultiplier,
       [](Decoder& d) { return d.apply([](Word a, Word b) { return a + b; }); }},
      {"IABS", kInteger,
       [](Decoder& d) { return d.apply([](Word a) { return a >> 31 != 0 ? -a : a; }); }},
      {"LEA", kInteger, shift_and_add},
      {"IMAD", kMultiplier, multiply_add},
      {"LOP3", kInteger, logic},
      {"PLOP3", kInteger, predicate_logic},
      {"SHF", kInteger, funnel_shift},
      {"PRMT", kInteger,
       [](Decoder& d) {
         return d.apply([](Word a, Word by, Word b) { return permute(a, by, b); });
       }},
      {"SGXT", kInteger, extend},
      {"BMSK", kInteger,
       [](Decoder& d) {
         return d.apply([](Word at, Word n) { return ones_below(Wide{at} + n) & ~ones_below(at); });
       }},
      {"VIMNMX", kInteger, min_or_max},
      {"VIMNMX3", kInteger,
       [](Decoder& d) {
         return d.apply([sign = sign_unless_unsigned(d)](Word a, Word b, Word c, bool least) {
           return extreme(extreme(a, b, least, sign), c, least, sign);
         });
       }},
      {"VIADDMNMX", kInteger,
       [](Decoder& d) {
         return d.apply([sign = sign_unless_unsigned(d)](Word a, Word b, Word c, bool least) {
           return extreme(a + b, c, least, sign);
         });
       }},
      {"ISETP", kInteger, compare},
      {"POPC", kSpecial,
       [](Decoder& d) { return d.apply([](Word a) { return Int{std::popcount(a)}; }); }},
      {"FLO", kSpecial, find_leading_one},
      {"BREV", kSpecial,
       [](Decoder& d) { return d.apply([](Word a) { return reverse_bits(a); }); }},
      {"P2R", kInteger, save_predicates},
      {"R2P", kInteger, restore_predicates},
  };
}

}  // namespace sass
