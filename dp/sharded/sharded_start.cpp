#include "dp/sharded/sharded_start.h"

#include <atomic>

#include "dp/group/channel.h"
#include "runner/checks.h"
#include "runner/requests/request_seed.h"
#include "sampling/row/philox.h"

namespace samedraw::dp {
namespace {

// A watermark's settings as text. Errors quote this, so it leaves out the keys.
std::string settings_of(const std::optional<Watermark>& watermark) {
  if (!watermark) return "none";
  const std::optional<int> history = watermark->max_history;
  return concat(kWatermarkSchemeNames.at(static_cast<std::size_t>(watermark->scheme)),
                " with context_width ", watermark->context_width,
                history ? concat(", max_history ", *history) : "",
                watermark->search_prompt ? ", search_prompt" : "",
                watermark->second_key ? ", a second_key" : "",
                watermark->alpha ? concat(", alpha ", exact_text(*watermark->alpha)) : "",
                watermark->max_probability < 1
                    ? concat(", max_probability ", exact_text(watermark->max_probability))
                    : "");
}

// Lets ranks compare their keys without sending them.
std::uint64_t fingerprint_of(const std::optional<Watermark>& watermark) {
  if (!watermark) return 0;
  const std::array<std::uint64_t, 4> start = philox<std::uint64_t>({}, watermark->key);
  const auto words = philox(start, watermark->second_key.value_or(0));
  return words[0] << 32 | (words[1] & UINT32_MAX);
}

void agree_on(Round& round, const RunnerConfig& config, Layout layout) {
  round.agree("layout", std::string(kLayoutNames.at(static_cast<std::size_t>(layout))));
  round.agree("vocab_size", config.vocab_size);
  round.agree("max_num_reqs", config.max_num_reqs);
  round.agree("max_model_len", config.max_model_len);
  round.agree("memory_limit", config.memory_limit);
  round.agree("the watermark", settings_of(config.watermark));
  round.agree("on_nan", config.on_nan == OnNan::fail ? "'fail'" : "'mask'");
  round.agree("stop", config.stop);
  for (const auto& [name, ids] : {std::pair("eos_token_ids", &config.eos_token_ids),
                                  std::pair("think_start_ids", &config.think_start_ids),
                                  std::pair("think_end_ids", &config.think_end_ids),
                                  std::pair("think_closing_ids", &config.think_closing_ids)}) {
    round.agree(name, concat("[", join(*ids), "]"));
  }
}

}  // namespace

Layout parse_layout(std::string_view name) {
  const auto* found = std::find(kLayoutNames.begin(), kLayoutNames.end(), name);
  if (found == kLayoutNames.end()) {
    refuse("layout must be one of ", join(kLayoutNames), ", got '", name, "'");
  }
  return static_cast<Layout>(found - kLayoutNames.begin());
}

Runner start_runner(Group& group, RunnerConfig config, Layout layout, bool lockstep,
                    SharedStart& shared) {
  static std::atomic<std::int64_t> made = 0;
  std::optional<Runner> runner;
  const std::vector<Payload> payloads =
      group.channel().exchange("ShardedRunner", [&](Round& round) {
        config.validate();
        if (config.device != group.backend()->device()) {
          refuse("the runner is on ", config.device.name(), ", but its group is on ",
                 group.backend()->device().name());
        }
        agree_on(round, config, layout);
        round.agree("lockstep", lockstep);
        config.stream = group.stream();
        if (group.rank() != 0) return;
        runner.emplace(config);
        round.send_to_all({encode(
            SharedStart{config.seed, ++made, fresh_seed(), fingerprint_of(config.watermark)})});
      });
  group.channel().exchange("the end of ShardedRunner", [&](Round& /*round*/) {
    shared = decode<SharedStart>(payloads[0].host, "the seed from rank 0");
    if (config.seed && !shared.seed)
      refuse("it has a seed, but rank 0 has none: all ranks use rank 0's seed, so give it there");
    if (shared.key_fingerprint != fingerprint_of(config.watermark))
      refuse("its watermark's key differs from rank 0's");
    config.seed = shared.seed;
    if (!runner) runner.emplace(config);
  });
  return std::move(runner).value();  // NOLINT(bugprone-unchecked-optional-access): set above
}

}  // namespace samedraw::dp
