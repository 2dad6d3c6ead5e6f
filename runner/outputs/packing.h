// An output as bytes, for another rank or for a file.
#pragma once

#include "runner/outputs/manifest.h"
#include "runner/outputs/wire.h"
#include "samedraw/output.h"
#include "sampling/device/backend.h"

namespace samedraw {

// A message in two parts: bytes that the host reads, and `data`, which is in a backend's memory.
struct Payload {
  Bytes host = {};
  Buffer data = {};
  std::size_t data_bytes = 0;
};

// `output` must come from `assemble`. The payload's data is the output's own memory.
Payload pack(const Output& output);
// Checks every size against the payload's, and the results too where the host can read them.
// `subject` names the payload in errors. The output's memory is the payload's own data.
Output unpack(const Payload& payload, const std::shared_ptr<Backend>& backend,
              std::string_view subject);
// Only the manifest, for a payload whose data went elsewhere. Its prompt scores have no memory.
std::shared_ptr<const Manifest> unpack_manifest(const Payload& payload, std::string_view subject);

}  // namespace samedraw
