#include "dp/header.h"

#include <algorithm>
#include <iomanip>

namespace samedraw::dp {
namespace {

constexpr std::uint64_t kMagic = 0x77617264656d6173;  // "samedraw"
constexpr std::size_t kMaxTerms = 16;
constexpr std::size_t kMaxTermBytes = 160;
constexpr std::size_t kMaxErrorBytes = 2048;

// The start of a long text, cut between UTF-8 characters, with a digest so that it stays distinct.
std::string shortened(std::string_view text, std::size_t most) {
  if (text.size() <= most) return std::string(text);
  while (most > 0 && (static_cast<unsigned char>(text[most]) & 0xc0) == 0x80) --most;
  return concat(text.substr(0, most), "... (digest ", digest(std::as_bytes(std::span(text))), ")");
}

[[noreturn]] void disagree(std::string_view name, std::string_view first, std::size_t rank,
                           std::string_view other) {
  refuse("ranks disagree on ", name, ": rank 0 has ", first, ", but rank ", rank, " has ", other);
}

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
  if (failed->status == Status::refused) refuse(message);
  throw std::runtime_error(message);
}

}  // namespace

Bytes write_header(const Header& header) {
  Writer writer;
  writer.fixed(kMagic);
  writer.text(shortened(header.version, kMaxTermBytes));
  writer.number(static_cast<std::uint64_t>(header.status));
  if (header.status != Status::ready) {
    writer.text(shortened(header.error, kMaxErrorBytes));
    return std::move(writer).bytes();
  }
  if (header.terms.size() > kMaxTerms) throw std::logic_error("a round has too many terms");
  writer.number(header.terms.size());
  for (const std::string& term : header.terms) writer.text(shortened(term, kMaxTermBytes));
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
    return header;
  }
  header.terms.resize(reader.number<std::size_t>("its number of terms", 0, kMaxTerms));
  for (std::string& term : header.terms) term = reader.text("the length of a term");
  return header;
}

void check_headers(std::span<const Header> headers, std::span<const Term> terms) {
  for (std::size_t rank = 1; rank < headers.size(); ++rank) {
    if (headers[rank].version != headers[0].version) {
      disagree("samedraw's version", headers[0].version, rank, headers[rank].version);
    }
  }
  check_statuses(headers);
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const auto value = [&](std::size_t rank) -> std::string_view {
      const std::vector<std::string>& values = headers[rank].terms;
      return i < values.size() ? std::string_view(values[i]) : "nothing";
    };
    for (std::size_t rank = 1; rank < headers.size(); ++rank) {
      if (value(rank) != value(0)) disagree(terms[i].name, value(0), rank, value(rank));
    }
  }
}

std::string digest(ByteSpan bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const std::byte byte : bytes) {
    hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
  }
  return concat(std::hex, std::setfill('0'), std::setw(16), hash);
}

}  // namespace samedraw::dp
