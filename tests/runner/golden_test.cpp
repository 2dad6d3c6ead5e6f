// Checks tests/golden.txt with no Python, so that every build can. The inputs and the digest are
// those of test_golden.py, which also records new cases.
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>
#include <sstream>

#include "samedraw/isa.h"
#include "samedraw/runner.h"

namespace samedraw {
namespace {

constexpr int kNumTokens = 6;
constexpr int kPromptLength = 24;

using Settings = std::map<std::string, std::string>;

std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

std::uint64_t hash_at(std::uint64_t position, std::uint64_t index) {
  return mix((position << 32) + index);
}

std::vector<std::string> split(const std::string& text, std::string_view separators) {
  std::vector<std::string> words;
  for (std::size_t at = text.find_first_not_of(separators); at != std::string::npos;) {
    const std::size_t end = text.find_first_of(separators, at);
    words.push_back(text.substr(at, end - at));
    at = text.find_first_not_of(separators, end);
  }
  return words;
}

// The strings and numbers of a JSON value.
std::vector<std::string> atoms(const std::string& json) { return split(json, "[]{},:\""); }

Settings settings_of(const std::string& text) {
  Settings settings;
  for (const std::string& item : split(text, " ")) {
    const std::vector<std::string> sides = split(item, "=");
    settings[sides.at(0)] = sides.at(1);
  }
  return settings;
}

void parse(const std::string& json, double& value) { value = std::stod(json); }
void parse(const std::string& json, Int& value) { value = std::stoll(json); }
void parse(const std::string& json, bool& value) { value = json == "true"; }
void parse(const std::string& json, Seed& value) { value = std::stoull(json); }
void parse(const std::string& json, LogprobsMode& value) {
  value = parse_logprobs_mode(atoms(json).at(0));
}
void parse(const std::string& json, TokenIds& value) {
  for (const std::string& id : atoms(json)) value.push_back(std::stoi(id));
}
void parse(const std::string& json, TokenLists& value) {
  for (const std::string& list : split(json, "]")) parse(list, value.emplace_back());
}
void parse(const std::string& json, PromptTokenIds& value) { parse(json, value.everywhere); }
void parse(const std::string& json, LogitBias& value) {
  for (const std::string& pair : split(json, "]")) {
    value[std::stoi(atoms(pair).at(0))] = std::stod(atoms(pair).at(1));
  }
}
void parse(const std::string& json, RepetitionDetection& value) {
  const std::vector<std::string> words = atoms(json);
  value = {std::stoll(words.at(1)), std::stoll(words.at(3)), std::stoll(words.at(5)),
           words.back() == "true"};
}
void parse(const std::string& json, LengthPenalty& value) {
  value = {std::stoll(atoms(json).at(0)), std::stod(atoms(json).at(1))};
}
void parse(const std::string& json, FilterOrder& value) {
  if (!json.starts_with('[')) {
    value = filter_preset(atoms(json).at(0));
    return;
  }
  for (const std::string& name : atoms(json)) value.push_back(parse_filter(name));
}
void parse(const std::string& /*json*/, std::vector<LogitsProcessor>& /*value*/) {
  FAIL() << "a file cannot hold a function";
}
void parse(const std::string& json, ThinkingParams& value) {
  const std::vector<std::string> words = atoms(json);
  for_each_thinking_field([&](const char* name, auto member) {
    const auto found = std::ranges::find(words, name);
    if (found != words.end()) parse(found[1], (value.*member).emplace());
  });
}
template <class T>
void parse(const std::string& json, std::optional<T>& value) {
  parse(json, value.emplace());
}

std::string describe(const TokenLogprobs& entry) {
  std::uint64_t state = 0;
  const auto absorb = [&](auto word) { state = mix(state ^ std::bit_cast<std::uint32_t>(word)); };
  absorb(entry.rank);
  absorb(entry.entropy.value_or(0));
  absorb(static_cast<int>(entry.kept_overflow));
  for (const int id : entry.kept_token_ids.value_or(TokenIds{})) absorb(id);
  for (const ScoredTokens* pairs : {&entry.top, &entry.named}) {
    for (const auto& [id, value] : *pairs) {
      absorb(id);
      absorb(value);
    }
  }
  std::ostringstream text;
  text << ' ' << entry.token_id << ':' << std::hex << std::bit_cast<std::uint32_t>(entry.logprob)
       << ':' << static_cast<std::uint32_t>(state);
  return text.str();
}

// For values that fp16 holds exactly, as normal numbers.
std::uint16_t to_float16(std::uint32_t bits) {
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  if (magnitude == 0) return 0;
  const std::uint32_t rebias = magnitude >= 0x7f800000U ? 224 : 112;
  return (bits >> 16 & 0x8000U) | ((magnitude >> 13) - (rebias << 10));
}

class Case {
 public:
  explicit Case(const std::string& line) {
    const std::vector<std::string> halves = split(line, ">|");
    inputs_ = settings_of(halves.at(0));
    inputs_.insert({{"dtype", "float32"}, {"unit", "0.125"}, {"eos", "[]"}, {"drafts", "[]"}});
    size_ = std::stoi(inputs_.at("vocab_size"));
    const Settings given = settings_of(halves.at(1));
    params_.logprobs = 0;
    for_each_field([&](const Field& field, auto member) {
      if (given.contains(field.name)) parse(given.at(field.name), params_.*member);
    });
  }

  std::string result() {
    RunnerConfig config{.vocab_size = size_, .seed = 99, .on_nan = OnNan::mask};
    if (size_ > 8) {
      config.think_start_ids = {1};
      config.think_end_ids = {7, 8};
    }
    if (inputs_.contains("scheme")) {
      config.watermark = {std::stoull(inputs_.at("key")),
                          parse_watermark_scheme(atoms(inputs_.at("scheme")).at(0)),
                          std::stoi(inputs_.at("context_width"))};
      if (inputs_.contains("alpha")) parse(inputs_.at("alpha"), config.watermark->alpha);
      if (inputs_.contains("second_key"))
        config.watermark->second_key = std::stoull(inputs_.at("second_key"));
    }
    parse(inputs_.at("eos"), config.eos_token_ids);
    Runner runner(config);
    TokenIds prompt(kPromptLength);
    for (int i = 0; i < kPromptLength; ++i) prompt[i] = static_cast<int>(mix(i) % 3);
    runner.add_request("a", prompt, params_);
    if (params_.prompt_logprobs) runner.score_prompt("a", logits(0, kPromptLength), 0);

    TokenIds drafts;
    parse(inputs_.at("drafts"), drafts);
    const int rows = 1 + static_cast<int>(drafts.size());
    std::string text = "=";
    for (int done = 0; done < kNumTokens;) {
      const int at = kPromptLength - 1 + done;
      Lists lists = runner
                        .step({"a"}, logits(at, rows), {.grammar_bitmask = bitmask(at, rows)},
                              {.draft_token_ids = {drafts}})
                        .tolists();
      for (const auto& entry : lists.prompt_logprobs["a"]) text += entry ? describe(*entry) : "";
      for (const auto& entry : lists.logprobs[0].value_or(std::vector<TokenLogprobs>{}))
        text += describe(entry);
      if (const FinishReason reason = lists.finish_reasons[0]; reason != FinishReason::none) {
        return text + ' ' + std::string(kFinishReasonNames[static_cast<int>(reason)]);
      }
      done += static_cast<int>(lists.sampled_token_ids[0].size());
    }
    return text;
  }

 private:
  Logits logits(int position, int rows) {
    const std::string dtype = atoms(inputs_.at("dtype")).at(0);
    const double unit = std::stod(inputs_.at("unit"));
    const double hole = inputs_.contains("holes") ? std::stod(atoms(inputs_.at("holes")).at(0)) : 0;
    const int lift = 12 * static_cast<int>(std::bit_width(static_cast<unsigned>(size_)));
    wide_.clear();
    narrow_.clear();
    for (int i = 0; i < rows * size_; ++i) {
      const int id = i % size_;
      const std::uint64_t h = hash_at(position + i / size_, id);
      int level = 12 * std::min(std::countr_zero(h), 20) + static_cast<int>((h >> 56) % 12);
      if (id < 3) level = std::min(level + lift, 255);
      const double fraction =
          dtype == "float32" ? static_cast<double>(h >> 32 & 0xffff) / 65536 : 0;
      const bool is_hole = hole != 0 && (h >> 48) % 7 == 0;
      wide_.push_back(static_cast<float>(is_hole ? hole : (level - 128 + fraction) * unit));
      const auto bits = std::bit_cast<std::uint32_t>(wide_.back());
      narrow_.push_back(dtype == "float16" ? to_float16(bits) : bits >> 16);
    }
    if (dtype == "float32") return {wide_.data(), DType::float32, rows, size_};
    return {narrow_.data(), dtype == "float16" ? DType::float16 : DType::bfloat16, rows, size_};
  }

  IntMatrix bitmask(int position, int rows) {
    if (!inputs_.contains("grammar")) return {};
    const int words = (size_ + 31) / 32;
    mask_.clear();
    for (int i = 0; i < rows * words; ++i) {
      mask_.push_back(static_cast<std::int32_t>(hash_at(position + i / words, i % words) >> 24));
    }
    return {mask_.data(), rows, words, words};
  }

  Settings inputs_;
  int size_;
  SamplingParams params_;
  std::vector<float> wide_;
  std::vector<std::uint16_t> narrow_;
  std::vector<std::int32_t> mask_;
};

TEST(Golden, EveryInstructionSetGivesTheRecordedBits) {
  const std::string_view before = active_isa();
  std::ifstream file(SAMEDRAW_GOLDEN_FILE);
  int cases = 0;
  for (std::string line, recorded; std::getline(file, line);) {
    if (!line.starts_with('>')) continue;
    std::getline(file, recorded);
    ++cases;
    for (const std::string_view isa : supported_isas()) {
      set_isa(isa);
      EXPECT_EQ(Case(line).result(), recorded) << line << " on " << isa;
    }
  }
  set_isa(before);
  EXPECT_GT(cases, 0) << "cannot read " << SAMEDRAW_GOLDEN_FILE;
}

}  // namespace
}  // namespace samedraw
