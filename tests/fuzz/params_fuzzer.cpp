// Any parameters are either refused by name, or give valid results step after step.
#include "tests/fuzz/requests.h"

namespace samedraw::fuzz {
namespace {

bool names_a_field(std::string_view message) {
  bool found = false;
  for_each_field(
      [&](const Field& field, auto /*member*/) { found |= message.starts_with(field.name); });
  return found;
}

void run(Input in) {
  const int vocab_size = 4 + in.below(200);
  Values values(in, vocab_size);
  const SamplingParams params = values.params();
  Runner runner({.vocab_size = vocab_size,
                 .max_num_reqs = 1,
                 .eos_token_ids = {3},
                 .seed = 1,
                 .think_start_ids = {1},
                 .think_end_ids = {2}});
  const TokenIds prompt = values.ids(24);
  try {
    runner.add_request("a", prompt, params);
  } catch (const std::invalid_argument& error) {
    require(names_a_field(error.what()), "a refusal names the parameter");
    require(runner.size() == 0, "a refused request is not added");
    return;
  }
  constexpr int kSteps = 8;
  const Rows rows(in, kSteps, vocab_size);
  for (int step = 0; step < kSteps; ++step) {
    const Output out =
        runner.step({"a"}, rows.logits(step, 1), {.grammar_bitmask = rows.bitmask(step, 1)});
    check_result(out.tolists(), 0, params, vocab_size);
  }
}

}  // namespace
}  // namespace samedraw::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  samedraw::fuzz::run({data, size});
  return 0;
}
