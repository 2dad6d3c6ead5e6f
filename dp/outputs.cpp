#include "samedraw/dp/outputs.h"

#include <algorithm>
#include <unordered_map>

#include "dp/group/channel.h"
#include "runner/backend_for.h"
#include "runner/outputs/assemble.h"

namespace samedraw::dp {
namespace {

std::string output_from(std::size_t rank) { return "the output from rank " + std::to_string(rank); }

void check_output(const Output& output, const Backend& backend) {
  if (!output.manifest) refuse("out is empty: it must come from a step");
  if (output.backend->device() != backend.device()) {
    refuse("out is on ", output.backend->device().name(), ", but must be on ",
           backend.device().name());
  }
}

std::shared_ptr<Backend> backend_to_read(const Output& output, void* stream) {
  if (!output.manifest) refuse("out is empty: it must come from a step");
  return backend_beside(*output.backend, stream);
}

bool all_stateless(std::span<const Output> parts) {
  return std::all_of(parts.begin(), parts.end(), [](const Output& part) {
    return part.manifest->stateless || part.manifest->entries.empty();
  });
}

// Refuses parts that cannot be joined. It reads only their manifests. `noun` is what the message
// calls a part.
void check_parts(std::span<const Output> parts, const char* noun) {
  const bool numbered = all_stateless(parts);
  std::unordered_map<std::string_view, std::size_t> part_of;
  part_of.reserve(parts.size() * parts[0].manifest->entries.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Manifest& manifest = *parts[i].manifest;
    if (manifest.vocab_size != parts[0].manifest->vocab_size) {
      refuse(noun, "s disagree on vocab_size: ", noun, " 0 has ", parts[0].manifest->vocab_size,
             ", but ", noun, " ", i, " has ", manifest.vocab_size);
    }
    for (const Manifest::Entry& entry : manifest.entries) {
      if (!entry.request || numbered) continue;
      if (const auto [found, fresh] = part_of.emplace(entry.request->id, i); !fresh) {
        refuse("request '", entry.request->id, "' is in both ", noun, " ", found->second, " and ",
               noun, " ", i, "; ids must be distinct across ", noun, "s");
      }
    }
  }
}

// Names each request after its row, as `sample` does.
void renumber(Output& output) {
  auto manifest = std::make_shared<Manifest>(*output.manifest);
  for (std::size_t i = 0; i < manifest->entries.size(); ++i) {
    std::shared_ptr<const RequestInfo>& request = manifest->entries[i].request;
    if (!request) continue;
    auto numbered = std::make_shared<RequestInfo>(*request);
    numbered->id = std::to_string(i);
    request = std::move(numbered);
  }
  output.manifest = std::move(manifest);
}

Output joined(const std::shared_ptr<Backend>& backend, std::span<const Output> parts,
              const char* noun) {
  check_parts(parts, noun);
  std::vector<EntryRef> picks;
  int columns = 0;
  for (const Output& part : parts) {
    for (const EntryRef& pick : all_of(part)) picks.push_back(pick);
    columns = std::max(columns, part.manifest->shape.columns);
  }
  Output joined = assemble(backend, parts[0].manifest->vocab_size, picks, columns);
  if (all_stateless(parts)) renumber(joined);
  return joined;
}

// An output in which each of these requests ends with its error, and has no token.
Output failures(const std::shared_ptr<Backend>& backend, int vocab_size,
                const RequestErrors& errors) {
  auto manifest = std::make_shared<Manifest>(vocab_size, errors.size());
  for (const auto& [id, message] : errors)
    manifest->add(std::make_shared<RequestInfo>(RequestInfo{id, {}, message, {}}), 1);
  Output output{backend, backend->allocate(manifest->bytes()), manifest};
  backend->fill(output.buffer.get(), 0, manifest->bytes() / 4);
  const Outcomes outcomes = output.outcomes();
  backend->fill(outcomes.finish, static_cast<std::uint32_t>(FinishReason::error), errors.size());
  backend->fill(outcomes.fault, static_cast<std::uint32_t>(Fault::failed_by_caller), errors.size());
  return output;
}

std::vector<Output> take_apart(const std::shared_ptr<Backend>& backend, const Output& output,
                               const ReqIdsPerRank& req_ids_per_rank,
                               std::span<const RequestErrors> errors_per_rank = {}) {
  const Manifest& manifest = *output.manifest;
  std::unordered_map<std::string_view, std::size_t> entry_of;
  for (std::size_t i = 0; i < manifest.entries.size(); ++i) {
    if (manifest.entries[i].request) entry_of.emplace(manifest.entries[i].request->id, i);
  }
  std::vector<bool> taken(manifest.entries.size());
  std::vector<Output> parts;
  for (const std::vector<ReqId>& req_ids : req_ids_per_rank) {
    const RequestErrors none;
    const RequestErrors& errors = errors_per_rank.empty() ? none : errors_per_rank[parts.size()];
    const Output failed =
        errors.empty() ? Output{} : failures(backend, manifest.vocab_size, errors);
    std::vector<EntryRef> picks(req_ids.size());
    for (std::size_t i = 0; i < req_ids.size(); ++i) {
      const ReqId& id = req_ids[i];
      if (!id) continue;
      if (const auto error = errors.find(*id); error != errors.end()) {
        picks[i] = {&failed, static_cast<std::size_t>(std::distance(errors.begin(), error))};
        continue;
      }
      const auto found = entry_of.find(*id);
      if (found == entry_of.end()) refuse("request '", *id, "' is not in out");
      if (taken[found->second]) refuse("request '", *id, "' is repeated in req_ids_per_rank");
      taken[found->second] = true;
      picks[i] = {&output, found->second};
    }
    parts.push_back(assemble(backend, manifest.vocab_size, picks, manifest.shape.columns));
  }
  return parts;
}

}  // namespace

Output merge(std::span<const Output> parts, void* stream) {
  if (parts.empty()) refuse("merge needs at least one output");
  const std::shared_ptr<Backend> backend = backend_to_read(parts[0], stream);
  const TrimGuard trim(*backend);
  for (const Output& part : parts) check_output(part, *backend);
  return joined(backend, parts, "part");
}

std::vector<Output> split(const Output& output, const ReqIdsPerRank& req_ids_per_rank,
                          void* stream) {
  const std::shared_ptr<Backend> backend = backend_to_read(output, stream);
  const TrimGuard trim(*backend);
  return take_apart(backend, output, req_ids_per_rank);
}

std::optional<Output> gather(Group& group, const Output& output, std::optional<int> dst) {
  const std::vector<Payload> payloads = group.channel().exchange("gather", [&](Round& round) {
    check_output(output, *group.backend());
    if (dst) group.channel().check_rank("dst", *dst);
    const Manifest& manifest = *output.manifest;
    round.agree("dst", dst);
    round.agree("vocab_size", manifest.vocab_size);
    Payload payload = pack(
        assemble(group.backend(), manifest.vocab_size, all_of(output), manifest.shape.columns));
    if (!dst) return round.send_to_all(std::move(payload));
    // The other ranks get only the manifest, so that they too refuse a request that two ranks have.
    round.send_to_all({payload.host});
    round.send(*dst, std::move(payload));
  });
  const bool receives = !dst || *dst == group.rank();
  std::vector<Output> parts;
  parts.reserve(payloads.size());
  for (const Payload& payload : payloads) {
    const std::string subject = output_from(parts.size());
    parts.push_back(receives ? unpack(payload, group.backend(), subject)
                             : Output{{}, {}, unpack_manifest(payload, subject)});
  }
  if (receives) return joined(group.backend(), parts, "rank");
  check_parts(parts, "rank");
  return std::nullopt;
}

Output scatter(Group& group, const Output* output, const ReqIdsPerRank& req_ids_per_rank, int src,
               std::span<const RequestErrors> errors_per_rank) {
  const std::vector<Payload> payloads = group.channel().exchange("scatter", [&](Round& round) {
    group.channel().check_rank("src", src);
    round.agree("src", src);
    if (group.rank() != src) return;
    if (output == nullptr) refuse("scatter's src has no out to give");
    check_output(*output, *group.backend());
    if (std::ssize(req_ids_per_rank) != group.size()) {
      refuse("req_ids_per_rank has ", req_ids_per_rank.size(), " lists, but the group has ",
             group.size(), " ranks");
    }
    if (!errors_per_rank.empty() && std::ssize(errors_per_rank) != group.size())
      refuse("errors are given for ", errors_per_rank.size(), " of ", group.size(), " ranks");
    const std::vector<Output> parts =
        take_apart(group.backend(), *output, req_ids_per_rank, errors_per_rank);
    for (int rank = 0; rank < group.size(); ++rank) round.send(rank, pack(parts[rank]));
  });
  Output part = unpack(payloads[src], group.backend(), output_from(src));
  part.record_ready();
  return part;
}

}  // namespace samedraw::dp
