#include "dp/group/header.h"

#include <algorithm>
#include <iomanip>

namespace samedraw::dp {
namespace {

constexpr std::uint64_t kMagic = 0x77617264656d6173;  // "samedraw"
constexpr std::size_t kMaxClaims = 16;
constexpr std::size_t kMaxClaimBytes = 160;
constexpr std::size_t kMaxErrorBytes = 2048;

// The last place up to `at` that is between UTF-8 characters.
std::size_t boundary(std::string_view text, std::size_t at) {
  while (at > 0 && at < text.size() && (static_cast<unsigned char>(text[at]) & 0xc0) == 0x80) --at;
  return at;
}

// The start of a long text, with a digest so that it stays distinct.
std::string shortened(std::string_view text, std::size_t most) {
  if (text.size() <= most) return std::string(text);
  return concat(text.substr(0, boundary(text, most)), "... (digest ",
                digest(std::as_bytes(std::span(text))), ")");
}

// Throws the first rank's error, if any has one. It names that rank, unless all have the same
// error.
void check_statuses(std::span<const Header> headers) {
  const auto failed = std::find_if(headers.begin(), headers.end(), [](const Header& header) {
    return header.status != Status::ready;
  });
  if (failed == headers.end()) return;
  const bool everywhere = std::all_of(headers.begin(), headers.end(), [&](const Header& header) {
    return header.error == failed->error;
  });
  const std::string message =
      everywhere ? failed->error : concat("rank ", failed - headers.begin(), ": ", failed->error);
  if (failed->status == Status::refused) refuse_as(failed->error_type, message);
  throw std::runtime_error(escape_nuls(message));
}

}  // namespace

Bytes write_header(const Header& header) {
  Writer writer;
  writer.fixed(kMagic);
  writer.text(shortened(header.version, kMaxClaimBytes));
  writer.number(static_cast<std::uint64_t>(header.status));
  if (header.status != Status::ready) {
    writer.text(shortened(header.error, kMaxErrorBytes));
    writer.text(shortened(header.error_type, kMaxClaimBytes));
    return std::move(writer).bytes();
  }
  if (header.claims.size() > kMaxClaims) throw std::logic_error("a round has too many claims");
  writer.number(header.claims.size());
  for (const std::string& claim : header.claims) writer.text(shortened(claim, kMaxClaimBytes));
  return std::move(writer).bytes();
}

Header read_header(Reader& reader, std::string_view version) {
  if (reader.fixed<std::uint64_t>() != kMagic) {
    reader.reject("it is not from samedraw, so that rank may be in another collective call");
  }
  Header header{std::string(reader.text("the length of its version"))};
  if (header.version != version) return header;
  header.status =
      static_cast<Status>(reader.number("its status", 0, static_cast<int>(Status::failed)));
  if (header.status != Status::ready) {
    header.error = reader.text("the length of its error");
    header.error_type = reader.text("the length of its error's type");
    return header;
  }
  header.claims.resize(reader.number<std::size_t>("its number of claims", 0, kMaxClaims));
  for (std::string& claim : header.claims) claim = reader.text("the length of a claim");
  return header;
}

bool Disagreement::shortened() const {
  return std::min(first.size(), other.size()) > kMaxClaimBytes;
}

std::optional<Disagreement> compare_headers(std::span<const Header> headers) {
  const auto ranks = static_cast<int>(headers.size());
  std::size_t claims = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    if (headers[rank].version != headers[0].version) {
      disagree("samedraw's version", headers[0].version, rank, headers[rank].version);
    }
    claims = std::max(claims, headers[rank].claims.size());
  }
  check_statuses(headers);
  for (std::size_t i = 0; i < claims; ++i) {
    const auto value = [&](int rank) -> std::string_view {
      const std::vector<std::string>& values = headers[rank].claims;
      return i < values.size() ? std::string_view(values[i]) : "nothing";
    };
    for (int rank = 1; rank < ranks; ++rank) {
      if (value(rank) != value(0)) return Disagreement{i, rank, value(0), value(rank)};
    }
  }
  return {};
}

void disagree(std::string_view name, std::string_view first, int rank, std::string_view other) {
  const std::size_t same =
      std::mismatch(first.begin(), first.end(), other.begin(), other.end()).first - first.begin();
  const std::size_t start =
      same < kMaxClaimBytes / 2 ? 0 : boundary(first, same - kMaxClaimBytes / 3);
  const auto part = [&](std::string_view value) {
    return (start == 0 ? "" : "...") + shortened(value.substr(start), kMaxClaimBytes);
  };
  refuse("ranks disagree on ", name, ": rank 0 has ", part(first), ", but rank ", rank, " has ",
         part(other));
}

std::uint64_t hash_of(ByteSpan bytes, std::uint64_t hash) {
  for (const std::byte byte : bytes) {
    hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
  }
  return hash;
}

std::string digest(ByteSpan bytes) {
  return concat(std::hex, std::setfill('0'), std::setw(16), hash_of(bytes));
}

}  // namespace samedraw::dp
