// The timing model's results for Python, and a way for it to launch other projects' kernels.
#include <cuda_runtime.h>

#include <sstream>

#include "engine.h"
#include "harness.h"

namespace sass {
namespace {

constexpr std::size_t kInstructionsPerCacheLine = 8;

std::size_t bytes_of_code_touched(const Profile& profile) {
  std::size_t lines = 0, next_line = 0;
  for (std::size_t pc = 0; pc < profile.runs.size(); ++pc) {
    if (profile.runs[pc] == 0 || pc / kInstructionsPerCacheLine < next_line) continue;
    ++lines;
    next_line = pc / kInstructionsPerCacheLine + 1;
  }
  return lines * kInstructionsPerCacheLine * kInstructionBytes;
}

// A row of function, source line, opcode, warp instructions and cycles for each that ran.
void write_places(std::ostream& out, const KernelListing& listing, const Profile& profile) {
  using Place = std::array<std::string_view, 3>;
  std::map<Place, std::pair<std::int64_t, Cycles>> places;
  for (std::size_t pc = 0; pc < profile.runs.size(); ++pc) {
    if (profile.runs[pc] == 0) continue;
    const Line& line = listing.lines[pc];
    std::string_view text = line.text;
    if (text.starts_with('@')) cut(text, " ");
    auto& [runs, cycles] = places[{line.function, line.source, cut(text, " ")}];
    runs += profile.runs[pc];
    cycles += profile.waits[pc];
  }
  std::map<std::string_view, std::string> names;
  const char* separator = "";
  for (const auto& [place, counts] : places) {
    auto [function, source, opcode] = place;
    if (!names.contains(function)) names[function] = short_name(function);
    out << separator << "[\"" << names[function] << "\", \"";
    if (!source.empty()) out << cut(source, "\", line ") << ':';
    out << source << "\", \"" << opcode << "\", " << counts.first << ", " << counts.second << ']';
    separator = ", ";
  }
}

void write_launch(std::ostream& out, const Launch& launch, const Profile& profile) {
  const KernelListing& listing = launch.kernel->listing;
  out << R"({"kernel": ")" << short_name(listing.name) << '"';
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, std::size_t>>{
           {"blocks", launch.num_blocks()},
           {"threads", launch.threads},
           {"registers", listing.registers},
           {"stack_bytes", listing.stack_bytes},
           {"shared_bytes", launch.shared_bytes()},
           {"resident_blocks", resident_blocks(launch)},
           {"code_bytes", listing.lines.size() * kInstructionBytes},
           {"code_bytes_touched", bytes_of_code_touched(profile)},
           {"bytes_touched", profile.bytes_touched},
           {"cycles", profile.cycles}}) {
    out << ", \"" << name << "\": " << value;
  }
  out << R"(, "places": [)";
  write_places(out, listing, profile);
  out << "]}";
}

// Null, or the message of the fault that `call` throws, which is valid until the next one.
template <class F>
const char* fault_of(F call) {
  static std::string message;
  try {
    call();
    return nullptr;
  } catch (const Fault& fault) {
    message = fault.what();
    return message.c_str();
  }
}

}  // namespace
}  // namespace sass

extern "C" {

// The backend asks once, so this comes before the first runner.
[[gnu::visibility("default")]] void sass_set_multiprocessors(int count) {
  harness::settings().multiprocessors = count;
}

// Takes the kernel of this name from a listing of nvdisasm's.
[[gnu::visibility("default")]] const char* sass_load(const char* listing, const char* name,
                                                     const sass::Kernel** kernel, int* registers) {
  return sass::fault_of([&] {
    sass::load(listing);
    *kernel = &sass::find_kernel(name);
    *registers = static_cast<int>((*kernel)->listing.registers);
  });
}

// Runs a kernel to its end, on the host's memory.
[[gnu::visibility("default")]] const char* sass_launch(const sass::Kernel* kernel, unsigned x,
                                                       unsigned y, unsigned z, unsigned threads,
                                                       int shared_bytes, void* const* arguments) {
  return sass::fault_of([&] {
    harness::settings().hide_device_memory = false;
    sass::allow_shared_memory(*kernel, shared_bytes);
    sass::launch(*kernel, {{x, y, z}, {threads, 1, 1}, static_cast<std::size_t>(shared_bytes)},
                 arguments);
    if (cudaDeviceSynchronize() != cudaSuccess) throw sass::Fault(harness::fault());
  });
}

[[gnu::visibility("default")]] void sass_start_timing() { sass::timed_launches().emplace(); }

// A JSON list of the launches since the start. It is valid until the next call.
[[gnu::visibility("default")]] const char* sass_stop_timing() {
  static std::string json;
  std::ostringstream out;
  const char* separator = "";
  for (const auto& [launch, profile] : sass::timed_launches().value()) {
    sass::write_launch(out << separator, launch, profile);
    separator = ", ";
  }
  sass::timed_launches().reset();
  json = '[' + out.str() + ']';
  return json.c_str();
}
}
