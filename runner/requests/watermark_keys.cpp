#include "runner/requests/watermark_keys.h"

#include <bit>
#include <cmath>

#include "sampling/row/arithmetic.h"

namespace samedraw {
namespace {

// SHA-256's constants: for each of the first primes, the first 32 fractional bits of its `root`.
template <std::size_t kCount>
std::array<std::uint32_t, kCount> root_fractions(double (*root)(double)) {
  std::array<std::uint32_t, kCount> words{};
  int prime = 1;
  for (std::uint32_t& word : words) {
    for (int divisor = 0; divisor != prime;) {
      ++prime;
      for (divisor = 2; prime % divisor != 0;) ++divisor;
    }
    word = static_cast<std::uint32_t>(static_cast<std::uint64_t>(root(prime) * 0x1p32));
  }
  return words;
}

// vLLM's subkey: the first 8 bytes of the SHA-256 of "key_", a letter and the key, all big-endian.
// The message fits one block. The library links to no cryptography for this one hash.
std::uint64_t subkey(std::uint64_t key, char letter) {
  static const auto initial = root_fractions<8>(std::sqrt);
  static const auto round_constants = root_fractions<64>(std::cbrt);
  constexpr std::uint32_t kPrefix = 'k' << 24 | 'e' << 16 | 'y' << 8 | '_';
  constexpr int kMessageBits = 8 * (5 + 8);
  std::array<std::uint32_t, 64> w = {kPrefix, static_cast<std::uint32_t>(letter << 24 | key >> 40),
                                     static_cast<std::uint32_t>(key >> 8),
                                     static_cast<std::uint32_t>(key << 24 | 1 << 23)};
  w[15] = kMessageBits;
  using std::rotr;
  for (int i = 16; i < 64; ++i) {
    w[i] = w[i - 16] + (rotr(w[i - 15], 7) ^ rotr(w[i - 15], 18) ^ w[i - 15] >> 3) + w[i - 7] +
           (rotr(w[i - 2], 17) ^ rotr(w[i - 2], 19) ^ w[i - 2] >> 10);
  }
  std::array state = initial;
  for (int i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = state;
    const std::uint32_t t = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                            round_constants[i] + w[i];
    const std::uint32_t u =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    state = {t + u, a, b, c, d + t, e, f, g};
  }
  return std::uint64_t{initial[0] + state[0]} << 32 | (initial[1] + state[1]);
}

float logit_for(double chance) {
  const auto rounded = static_cast<float>(chance);
  return rounded == 0 ? -kInfinity : static_cast<float>(logarithm(rounded));
}

}  // namespace

WatermarkKeys keys_of(const Watermark& watermark) {
  WatermarkKeys keys{watermark.key, watermark.key, watermark.scheme, false, 0, {}};
  if (watermark.second_key) {
    keys.two = true;
    keys.second = *watermark.second_key;
    keys.coin_limit = static_cast<std::uint32_t>(watermark.alpha.value_or(0.5) * 0x1p32);
  } else if (const auto alpha = watermark.alpha) {
    keys.two = true;
    keys.first = subkey(watermark.key, 'a');
    keys.second = subkey(watermark.key, 'b');
    keys.logits = {logit_for(1 - *alpha), logit_for(*alpha)};
  }
  return keys;
}

}  // namespace samedraw
