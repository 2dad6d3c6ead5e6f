// Takes a step of one workload on the AVX2 kernels, for ci/instructions.py to count under
// callgrind.
//
// Usage: workload_step BF16_LOGITS_FILE VOCAB_SIZE [FIELD VALUE]...
// Standard input has two lines of token ids for each row: its prompt, and its output.
#include <fstream>
#include <iostream>
#include <iterator>
#include <sstream>

#include "samedraw/samedraw.h"

namespace samedraw {
namespace {

void set_field(SamplingParams& params, const std::string& name, const std::string& value) {
  bool found = false;
  for_each_field([&](const Field& field, auto member) {
    using T = std::remove_reference_t<decltype(params.*member)>;
    if (name != field.name) return;
    if constexpr (std::is_same_v<T, double>) {
      params.*member = std::stod(value);
      found = true;
    } else if constexpr (std::is_same_v<T, Int> || std::is_same_v<T, std::optional<Int>>) {
      params.*member = std::stoll(value);
      found = true;
    } else if constexpr (std::is_same_v<T, bool>) {
      params.*member = value == "True";
      found = true;
    } else if constexpr (std::is_same_v<T, LogprobsMode>) {
      params.*member = parse_logprobs_mode(value);
      found = true;
    }
  });
  if (!found) throw std::invalid_argument(name + " is not a number, a flag or a mode");
}

TokenIds ids_in(const std::string& line) {
  std::istringstream words(line);
  return {std::istream_iterator<std::int32_t>(words), {}};
}

// callgrind collects inside this function alone, which it finds by name.
[[gnu::noinline]] void counted_step(Runner& runner, const std::vector<ReqId>& ids,
                                    const Logits& logits) {
  runner.step(ids, logits);
}

void run(const std::vector<std::string>& arguments) {
  set_isa("avx2");
  const int vocab_size = std::stoi(arguments.at(1));
  SamplingParams params;
  for (std::size_t i = 2; i < arguments.size(); i += 2)
    set_field(params, arguments[i], arguments.at(i + 1));

  Runner runner({.vocab_size = vocab_size, .seed = 0});
  std::vector<std::string> names;
  for (std::string prompt, output; getline(std::cin, prompt) && getline(std::cin, output);) {
    names.push_back(std::to_string(names.size()));
    runner.add_request(names.back(), ids_in(prompt), params, ids_in(output));
  }
  std::vector<std::uint16_t> values(names.size() * vocab_size);
  std::ifstream file(arguments.at(0), std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(values.data()), 2 * std::ssize(values)))
    throw std::invalid_argument("too few logits in " + arguments.at(0));

  const std::vector<ReqId> ids(names.begin(), names.end());
  // A runner's first step allocates the scratch memory.
  runner.step({ids.at(0)}, {values.data(), DType::bfloat16, 1, vocab_size});
  counted_step(runner, ids, {values.data(), DType::bfloat16, std::ssize(ids), vocab_size});
}

}  // namespace
}  // namespace samedraw

int main(int count, char** arguments) {
  try {
    std::ios::sync_with_stdio(false);
    samedraw::run({arguments + 1, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
