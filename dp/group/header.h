// What a rank tells each other rank at the start of every round, in a frame of fixed size.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runner/outputs/wire.h"
#include "samedraw/dp/group.h"

namespace samedraw::dp {

// This size is the same in every release and for every call, as are the magic and the version that
// start a frame. So ranks that disagree on anything else can still exchange frames, and report what
// differs.
inline constexpr std::size_t kFrameBytes = 4096;

// Something that a rank states in a round, and that must be the same on every rank.
struct Claim {
  const char* name;
  std::string value;
};

// The part of a frame that is the same for every receiver.
struct Header {
  std::string version;
  Status status = Status::ready;
  std::string error = {};
  std::string error_type = {};  // see `error_type_of`
  std::vector<std::string> claims = {};
};

// Follows the header in a frame: the sizes of the two parts of the receiver's `Payload`, and which
// further transfers the sender needs for any of its payloads.
struct Sizes {
  std::uint64_t host = 0;
  std::uint64_t data = 0;
  std::uint64_t needs = 0;

  static constexpr std::uint64_t kHostTransfer = 1;
  static constexpr std::uint64_t kDeviceTransfer = 2;
};

// Long texts are shortened, so the result and a `Sizes` always fit in a frame.
Bytes write_header(const Header& header);
// Stops after the version if it is not `version`, since the rest may then have another form.
Header read_header(Reader& reader, std::string_view version);

// The first claim on which some rank's header differs from rank 0's.
struct Disagreement {
  std::size_t claim;
  int rank;
  std::string_view first;
  std::string_view other;

  // Whether both values were cut to fit the headers, which may then not show where they differ.
  [[nodiscard]] bool shortened() const;
};

// Takes the header of each rank. Throws if their versions differ or one has an error. Every rank
// compares the same headers, and so reaches the same result.
std::optional<Disagreement> compare_headers(std::span<const Header> headers);

// Throws the error for a disagreement. Of long values it shows the part around the first
// difference.
[[noreturn]] void disagree(std::string_view name, std::string_view first, int rank,
                           std::string_view other);

// FNV-1a. To go on from earlier bytes, pass their hash.
std::uint64_t hash_of(ByteSpan bytes, std::uint64_t hash = 0xcbf29ce484222325);
// Sixteen hex digits that stand for the bytes.
std::string digest(ByteSpan bytes);

// An array as a claim: its length, and its digest if the host can read it.
template <class T>
std::string describe_array(std::span<const T> values, bool on_device = false) {
  if (values.empty()) return "none";
  if (on_device) return concat(values.size(), " on the device");
  return concat(values.size(), " with digest ", digest(std::as_bytes(values)));
}

}  // namespace samedraw::dp
