// An output as bytes, for another rank or for a file.
#pragma once

#include "runner/output.h"
#include "runner/wire.h"

namespace samedraw {

// Bytes that the host reads, and bytes that stay in a backend's memory.
struct Parcel {
  Bytes host = {};
  Buffer data = {};
  std::size_t data_bytes = 0;
};

// `output` must come from `assemble`. The parcel shares its memory.
Parcel pack(const Output& output);
// Checks every size against the parcel's, and the results too where the host can read them.
// `subject` names the parcel in errors. The output shares its memory.
Output unpack(const Parcel& parcel, const std::shared_ptr<Backend>& backend,
              std::string_view subject);
// Only the manifest, for a parcel whose data went elsewhere. Its prompt scores have no memory.
std::shared_ptr<const Manifest> unpack_manifest(const Parcel& parcel, std::string_view subject);

// Later releases read these bytes. Waits for the device.
Bytes to_bytes(const Output& output);
// The output is on the CPU.
Output from_bytes(ByteSpan bytes);

}  // namespace samedraw
