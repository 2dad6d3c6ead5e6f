// An output as bytes, for another rank or for a file.
#pragma once

#include "runner/outputs/manifest.h"
#include "runner/outputs/wire.h"
#include "samedraw/output.h"
#include "sampling/device/backend.h"

namespace samedraw {

// Bytes that the host reads, and bytes that stay in a backend's memory.
struct Payload {
  Bytes host = {};
  Buffer data = {};
  std::size_t data_bytes = 0;
};

// `output` must come from `assemble`. The payload shares its memory.
Payload pack(const Output& output);
// Checks every size against the payload's, and the results too where the host can read them.
// `subject` names the payload in errors. The output shares its memory.
Output unpack(const Payload& payload, const std::shared_ptr<Backend>& backend,
              std::string_view subject);
// Only the manifest, for a payload whose data went elsewhere. Its prompt scores have no memory.
std::shared_ptr<const Manifest> unpack_manifest(const Payload& payload, std::string_view subject);

// The message for a fault that came from another rank without its output. It lacks the text of a
// processor's or a caller's own error, which only the request holds.
std::string describe_fault(Fault fault);

}  // namespace samedraw
