// The seeded draw, by Gumbel-max: the kept token with the largest logit / T plus Gumbel noise from
// a hash.
#pragma once

#include <cstdint>

#include "sampling/row/arithmetic.h"

namespace samedraw {

SAMEDRAW_INLINE double uniform(std::uint32_t hash) { return (hash + 0.5) * 0x1p-32; }

// The inverse of an odd number modulo 2^32. Each of Newton's steps doubles the bits that are right.
template <std::uint32_t kOdd>
inline constexpr std::uint32_t kInverse = [] {
  std::uint32_t x = kOdd;
  while (x * kOdd != 1) x *= 2 - x * kOdd;
  return x;
}();

// MurmurHash3_x86_32 of (seed, position, token id), or with `kComplement` its complement. The work
// on the id alone is kept apart, so that a backend can hold it in a table.
template <bool kComplement>
class MurmurNoise {
 public:
  SAMEDRAW_INLINE MurmurNoise(std::uint64_t seed, std::uint32_t position,
                              std::uint32_t hash_seed = 0)
      : rotated_(rotate(hash_seed, 13)) {
    rotated_ = rotate(absorb(premixed_id(static_cast<std::uint32_t>(seed))), 13);
    rotated_ = rotate(absorb(premixed_id(static_cast<std::uint32_t>(seed >> 32))), 13);
    rotated_ = rotate(absorb(premixed_id(position)), 13);
  }

  SAMEDRAW_INLINE static std::uint32_t premixed_id(std::uint32_t id) {
    return rotate(rotate(id * 0xcc9e2d51U, 15) * 0x1b873593U, 13);
  }

  // The hash without its last xor-shift (`finish`), which leaves the top 16 bits unchanged. `U` is
  // a uint32 or a vector.
  template <class U>
  [[nodiscard]] SAMEDRAW_INLINE U unfinished_hash(U premixed_id) const {
    const U h = avalanche(absorb(premixed_id), 16);
    return kComplement ? h ^ 0xffff0000U : h;  // `finish` carries that into the low half
  }

  SAMEDRAW_INLINE static std::uint32_t finish(std::uint32_t h) { return h ^ (h >> 16); }

  // A lower bound on the `finish` of `h` and of all that is larger.
  SAMEDRAW_INLINE static std::uint32_t least_finish(std::uint32_t h) {
    return h >> 16 == 0 ? h : h & 0xffff0000U;
  }

  [[nodiscard]] SAMEDRAW_INLINE std::uint32_t hash(int id) const {
    return finish(unfinished_hash(premixed_id(static_cast<std::uint32_t>(id))));
  }

  [[nodiscard]] SAMEDRAW_INLINE std::array<std::uint32_t, 4> four_hashes(int first) const {
    return {hash(first), hash(first + 1), hash(first + 2), hash(first + 3)};
  }

  // No two ids have the same hash, and these two find the 32-bit id that has a given one. No seed
  // affects the first, so a backend can hold it in a table. `U` is a uint32 or a vector.
  SAMEDRAW_INLINE static std::uint32_t unmixed_hash(std::uint32_t hash) {
    static_assert(!kComplement);
    std::uint32_t h = finish(hash) * kInverse<0xc2b2ae35U>;
    h = (h ^ (h >> 13) ^ (h >> 26)) * kInverse<0x85ebca6bU>;
    return rotate((finish(h ^ 16) - 0xe6546b64U) * kInverse<5>, 32 - 13);
  }

  template <class U>
  [[nodiscard]] SAMEDRAW_INLINE U id_of_unmixed(U unmixed) const {
    const U h = (unmixed ^ rotate(rotated_, 32 - 13)) * kInverse<0x1b873593U>;
    return (h >> 15 | h << 17) * kInverse<0xcc9e2d51U>;
  }

  // The u whose noise is -ln(-ln u).
  SAMEDRAW_INLINE static double variate(std::uint32_t hash) { return 1 - uniform(hash); }

  // MurmurHash3_x86_32 of the `size` words that word_at(i) gives, which are fewer than 2^14.
  template <class F>
  SAMEDRAW_TEAM __attribute__((always_inline)) static std::uint32_t hash_words(int size,
                                                                               F word_at) {
    std::uint32_t h = 0;
    SAMEDRAW_NO_UNROLL
    for (int i = 0; i < size; ++i) h = absorb(rotate(h, 13), premixed_id(word_at(i)));
    return finish(avalanche(h, 4 * size));
  }

 private:
  template <class U>
  SAMEDRAW_INLINE static U avalanche(U h, std::uint32_t bytes) {
    h = (h ^ (h >> 16) ^ bytes) * 0x85ebca6bU;
    return (h ^ (h >> 13)) * 0xc2b2ae35U;
  }

  SAMEDRAW_INLINE static std::uint32_t rotate(std::uint32_t x, int bits) {
#if defined(__CUDA_ARCH__)
    return __funnelshift_l(x, x, bits);  // nvcc would fold the shifts into more multiplications
#else
    return x << bits | x >> (32 - bits);
#endif
  }

  // One round of MurmurHash3. Rotation distributes over xor, so the state and the word are each
  // rotated beforehand.
  template <class U>
  SAMEDRAW_INLINE static U absorb(std::uint32_t rotated, U half) {
    return (half ^ rotated) * 5U + 0xe6546b64U;
  }

  template <class U>
  [[nodiscard]] SAMEDRAW_INLINE U absorb(U half) const {
    return absorb(rotated_, half);
  }

  std::uint32_t rotated_;
};

using Noise = MurmurNoise<false>;
// In SGLang's watermark a higher hash is more noise, and in a draw a lower one is.
using SglangNoise = MurmurNoise<true>;

// Falls from 22.9 at hash 0 to -3.13 at the largest, or lies between those.
template <class N = Noise>
SAMEDRAW_INLINE double gumbel(std::uint32_t hash) {
  return -logarithm(-logarithm(N::variate(hash)));
}

// One row's draw, with `Noise` or a watermark's. Scores are packed with ids like logits are, so the
// largest key wins.
template <class N>
struct DrawWith {
  Scale scale;
  N noise;

  // Below the top token's score whatever its hash, so a search can start from here.
  SAMEDRAW_INLINE static Key initial_best() { return last_key(-3.25F); }

  [[nodiscard]] SAMEDRAW_INLINE Key score(float x, int id, std::uint32_t hash) const {
    return make_key(saturate(scale.relative(x) + gumbel<N>(hash)), id);
  }

  // A bound that lets the draw skip the logarithms for most tokens. The top token loses to `best`
  // if the log2 of its hash is above this. It follows from u <= -ln(1 - u), with a margin far above
  // the rounding errors.
  SAMEDRAW_INLINE static float limit_bits(Key best) {
    return 32.01F - value_of(best) * static_cast<float>(kLog2E);
  }

  // A token `depth` bits of probability below the top loses to `best` if its hash is above this.
  SAMEDRAW_INLINE static float loose_limit(float depth, Key best) {
    const float bits = limit_bits(best) - depth;
    // An upper bound on 2^bits: a float built from these bits interpolates linearly between powers
    // of two.
    return bits_as<float>(
        static_cast<std::int32_t>((lesser(greater(-2.0F, bits), 64.0F) + 127) * 0x1p23F));
  }

  // A token with a logit of at most `x` loses unless its hash is below this, which is at most 2^32.
  [[nodiscard]] SAMEDRAW_INLINE std::uint64_t hash_limit(float x, Key best) const {
    const float limit = loose_limit(x >= scale.top ? 0 : scale.gap(x) * -scale.slope, best);
    return limit < 0.5F ? 0 : lesser(truncate_term(limit) + 1, std::uint64_t{1} << 32);
  }

  // An upper bound on the `gumbel` of `hash` and of all that is larger, with the same margin.
  SAMEDRAW_INLINE static float most_noise(std::uint32_t hash) {
    return (32.01F - log2_below(static_cast<float>(hash) + 0.5F)) * static_cast<float>(kLn2);
  }

  // Roughly, the score of a logit with that much noise.
  [[nodiscard]] SAMEDRAW_INLINE float most_score(float x, float noise) const {
    return (x >= scale.top ? 0 : scale.gap(x) * scale.slope * static_cast<float>(kLn2)) + noise;
  }

  // With noise of at most `noise`, a lower logit scores less than `goal`.
  [[nodiscard]] SAMEDRAW_INLINE float least_logit(float noise, float goal) const {
    return Lanes<float>::fma(goal - noise, scale.temperature, scale.top);
  }

  // The better of `best` and this token.
  [[nodiscard]] SAMEDRAW_INLINE Key better_of(Key best, float x, int id, std::uint32_t hash) const {
    return hash < hash_limit(x, best) ? greater(best, score(x, id, hash)) : best;
  }
};

using Draw = DrawWith<Noise>;

}  // namespace samedraw
