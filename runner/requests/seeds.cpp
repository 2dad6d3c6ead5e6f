#include "samedraw/seeds.h"

#include <sys/random.h>

#include <system_error>

#include "runner/requests/request_seed.h"
#include "sampling/support/refuse.h"

namespace samedraw {
namespace {

// One step of SplitMix64.
std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

}  // namespace

std::uint64_t seed_for_request(std::uint64_t runner_seed, std::string_view req_id) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : req_id) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return mix(mix(runner_seed) ^ hash);
}

std::uint64_t fresh_seed() {
  std::uint64_t seed = 0;
  if (getentropy(&seed, sizeof seed) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot get a random seed");
  return seed >> 1;  // see `derive_seed`
}

std::optional<std::uint64_t> given_seed(const RunnerConfig& config, const SamplingParams& params,
                                        std::string_view req_id) {
  if (params.seed && params.seeded()) return static_cast<std::uint64_t>(*params.seed);
  if (config.seed) return seed_for_request(*config.seed, req_id);
  return {};
}

std::int64_t derive_seed(std::span<const SeedPart> parts) {
  if (parts.empty()) refuse("derive_seed needs at least one part");
  std::uint64_t state = 0;
  const auto absorb = [&](std::uint64_t word) { state = mix(state ^ word); };
  // A part's first word gives its type and length, so no two lists of parts have the same words.
  for (const SeedPart& part : parts) {
    if (const auto* text = std::get_if<std::string_view>(&part)) {
      absorb(text->size() + 1);
      for (const char c : *text) absorb(static_cast<unsigned char>(c));
    } else {
      absorb(0);
      absorb(static_cast<std::uint64_t>(std::get<Seed>(part)));
    }
  }
  // 63 bits fit the signed seeds of other libraries, and are never -1, which means no seed.
  return static_cast<std::int64_t>(state >> 1);
}

}  // namespace samedraw
