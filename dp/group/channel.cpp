#include "dp/group/channel.h"

#include <algorithm>
#include <numeric>

namespace samedraw::dp {
namespace {

constexpr std::size_t aligned(std::size_t bytes) { return (bytes + 15) / 16 * 16; }

// How a payload travels. Its "message" is all of it that is in host memory: its data, unless that
// is on a GPU, and then its host bytes. The message follows the header in the frame if it fits, and
// otherwise takes a second transfer. Data on a GPU takes a transfer of its own.
struct Route {
  std::size_t host_at;  // where the host bytes start in the message
  std::size_t message_bytes;
  std::size_t device_bytes;
  std::size_t start_in_frame;

  Route(const Sizes& sizes, std::size_t header_bytes, bool on_host)
      : host_at(on_host ? sizes.data : 0),
        message_bytes(aligned(host_at + sizes.host)),
        device_bytes(on_host ? 0 : sizes.data),
        start_in_frame(aligned(header_bytes + sizeof(Sizes))) {}

  [[nodiscard]] bool in_frame() const { return start_in_frame + message_bytes <= kFrameBytes; }
  [[nodiscard]] std::uint64_t needs() const {
    return (in_frame() ? 0 : Sizes::kHostTransfer) |
           (device_bytes > 0 ? Sizes::kDeviceTransfer : 0);
  }

  void write(const Payload& payload, std::byte* message) const {
    std::copy_n(payload.data.get(), host_at, message);
    std::copy(payload.host.begin(), payload.host.end(), message + host_at);
  }
};

Sizes sizes_of(const std::shared_ptr<const Payload>& payload) {
  return payload ? Sizes{payload->host.size(), payload->data_bytes} : Sizes{};
}

Bytes write_frames(const Bytes& header, std::span<const std::shared_ptr<const Payload>> payloads,
                   bool on_host) {
  std::uint64_t needs = 0;
  for (const auto& payload : payloads) {
    needs |= Route(sizes_of(payload), header.size(), on_host).needs();
  }
  Bytes frames(payloads.size() * kFrameBytes);
  for (std::size_t rank = 0; rank < payloads.size(); ++rank) {
    std::byte* frame = &frames[rank * kFrameBytes];
    Sizes sizes = sizes_of(payloads[rank]);
    sizes.needs = needs;
    std::memcpy(std::copy(header.begin(), header.end(), frame), &sizes, sizeof sizes);
    const Route route(sizes, header.size(), on_host);
    if (payloads[rank] && route.in_frame())
      route.write(*payloads[rank], frame + route.start_in_frame);
  }
  return frames;
}

// By rank, what this rank sends after the frames. Ranks that get the same payload share one copy.
class Overflow {
 public:
  Overflow(std::span<const std::shared_ptr<const Payload>> payloads, std::size_t header_bytes,
           bool on_host)
      : host(payloads.size()), device(payloads.size()) {
    const Payload* written = nullptr;
    for (std::size_t rank = 0; rank < payloads.size(); ++rank) {
      if (!payloads[rank]) continue;
      const Route route(sizes_of(payloads[rank]), header_bytes, on_host);
      device[rank] = {payloads[rank]->data.get(), route.device_bytes};
      if (route.in_frame()) continue;
      if (written != payloads[rank].get()) {
        written = payloads[rank].get();
        route.write(*written, messages_.emplace_back(route.message_bytes).data());
      }
      host[rank] = messages_.back();
    }
  }

  std::vector<ByteSpan> host;
  std::vector<ByteSpan> device;

 private:
  std::vector<Bytes> messages_;
};

// Every rank's frame for this one, read and checked.
struct Frames {
  std::vector<Header> headers;
  std::vector<Sizes> sizes;
  std::vector<Route> routes;
  std::uint64_t needs = 0;
  // By rank, what this rank receives after the frames.
  std::vector<std::size_t> host_bytes;
  std::vector<std::size_t> device_bytes;

  Frames(const std::byte* frames, const GroupOptions& options) {
    for (int rank = 0; rank < options.host->size(); ++rank) {
      const std::string subject = "the header from rank " + std::to_string(rank);
      Reader reader({frames + rank * kFrameBytes, kFrameBytes}, subject);
      const Header& header = headers.emplace_back(read_header(reader, options.version));
      if (header.version != options.version) continue;
      const std::size_t header_bytes = kFrameBytes - reader.rest().size();
      const Sizes& next = sizes.emplace_back(reader.fixed<Sizes>());
      if (std::max(next.host, next.data) > options.max_message_bytes || next.data % 4 != 0) {
        reader.reject("it announces ", next.host, " and ", next.data, " bytes");
      }
      routes.emplace_back(next, header_bytes, options.backend->on_host());
      needs |= next.needs;
    }
    if (headers[options.host->rank()].version != options.version)
      refuse<CorruptDataError>("this rank's own header is damaged");
    for (const Route& route : routes) {
      if ((route.needs() & ~needs) != 0)
        refuse<CorruptDataError>("a header announces bytes that no rank will send");
      host_bytes.push_back(route.in_frame() ? 0 : route.message_bytes);
      device_bytes.push_back(route.device_bytes);
    }
  }

  // Finds each rank's payload in what the round's transfers brought: the frames themselves, the
  // messages that did not fit in them, and the data on a GPU.
  [[nodiscard]] std::vector<Payload> payloads(const Buffer& frames, const Buffer& messages,
                                              const Buffer& data, bool on_host) const {
    std::vector<Payload> all(routes.size());
    std::byte* next_message = messages.get();
    std::byte* next_data = data.get();
    for (std::size_t from = 0; from < all.size(); ++from) {
      const Route& route = routes[from];
      const Buffer message =
          route.in_frame()
              ? Buffer(frames, frames.get() + from * kFrameBytes + route.start_in_frame)
              : Buffer(messages, next_message);
      const std::byte* host = message.get() + route.host_at;
      all[from] = {Bytes(host, host + sizes[from].host),
                   on_host ? message : Buffer(data, next_data), sizes[from].data};
      next_message += host_bytes[from];
      next_data += device_bytes[from];
    }
    return all;
  }
};

std::string lost_touch(int rank, const std::exception& error) {
  return concat("rank ", rank,
                " lost touch with its group, which must be replaced: ", error.what());
}

}  // namespace

Channel::Channel(GroupOptions options)
    : options_(std::move(options)), host_memory_(make_cpu_backend()) {
  if (!options_.host) refuse("a group needs a collective for host memory");
  check_range("a group's size", size(), 1, 1 << 16);
  check_rank("the collective's rank", rank());
  if (!options_.backend) options_.backend = host_memory_;
  if (options_.version.empty()) options_.version = SAMEDRAW_VERSION;
  if (options_.backend->on_host()) return;
  if (!options_.device) refuse("a group on a GPU needs a collective for the GPU's memory");
  if (options_.device->rank() != rank() || options_.device->size() != size()) {
    refuse("this is rank ", rank(), " of ", size(), " on the host, but rank ",
           options_.device->rank(), " of ", options_.device->size(), " on the GPU");
  }
}

void Channel::check_rank(const char* name, int rank) const {
  check_range(name, rank, 0, size() - 1);
}

void Channel::check_in_touch() const {
  if (!failure_.empty()) throw std::runtime_error(failure_);
}

Buffer Channel::transfer(bool on_device, std::span<const ByteSpan> sends,
                         std::span<const std::size_t> received_bytes, std::byte* received) {
  check_in_touch();
  ++traffic_.collectives;
  for (int to = 0; to < size(); ++to) traffic_.bytes += to == rank() ? 0 : std::ssize(sends[to]);
  try {
    Buffer taken;
    if (received == nullptr) {
      const std::size_t bytes = std::reduce(received_bytes.begin(), received_bytes.end());
      taken = (on_device ? backend() : host_memory_)->allocate(bytes);
      received = taken.get();
    }
    (on_device ? options_.device : options_.host)
        ->all_to_all({sends, received, received_bytes, stream_, sizes_unchecked_});
    return taken;
  } catch (const std::exception& error) {
    failure_ = lost_touch(rank(), error);
    throw std::runtime_error(failure_);
  }
}

Buffer Channel::all_to_all(std::span<const ByteSpan> sends,
                           std::span<const std::size_t> received_bytes, std::byte* received) {
  return transfer(!backend()->on_host(), sends, received_bytes, received);
}

Buffer Channel::swap_frames(const Bytes& frames) {
  ++traffic_.rounds;
  std::vector<ByteSpan> sends(size());
  for (int to = 0; to < size(); ++to) sends[to] = {&frames[to * kFrameBytes], kFrameBytes};
  return transfer(false, sends, std::vector(size(), kFrameBytes));
}

void Channel::abandon(std::string_view error, Status status, std::string_view error_type) {
  const Bytes header =
      write_header({options_.version, status, std::string(error), std::string(error_type)});
  swap_frames(write_frames(header, Round(size()).payloads_, true));
}

void Channel::explain(const Disagreement& found, std::span<const Claim> claims) {
  const Claim claim =
      found.claim < claims.size() ? claims[found.claim] : Claim{"a further claim", ""};
  if (!found.shortened()) disagree(claim.name, found.first, found.rank, found.other);
  const std::vector<Payload> whole = exchange("the cause of a refusal", [&](Round& round) {
    if (rank() == 0 || rank() == found.rank) round.send_to_all({encode(claim.value)});
  });
  const auto value = [&](int from) { return decode<std::string>(whole[from].host, "a claim"); };
  disagree(claim.name, value(0), found.rank, value(found.rank));
}

Header Channel::prepare_round(Round& round, std::string_view call,
                              const std::function<void(Round&)>& prepare) {
  Header header{options_.version};
  try {
    round.agree("the call", std::string(call));
    round.agree("the device", backend()->on_host() ? "cpu" : "cuda");
    prepare(round);
    for (const auto& payload : round.payloads_) {
      const Sizes sizes = sizes_of(payload);
      check_range<LimitError>("the bytes sent to one rank", std::max(sizes.host, sizes.data), 0,
                              static_cast<long long>(options_.max_message_bytes));
    }
    for (const Claim& claim : round.claims_) header.claims.push_back(claim.value);
  } catch (const std::exception& error) {
    const bool refused = dynamic_cast<const std::invalid_argument*>(&error) != nullptr;
    header = {options_.version, refused ? Status::refused : Status::failed, error.what(),
              std::string(error_type_of(error))};
    round = Round(size());
  } catch (...) {
    abandon("the call was interrupted", Status::failed);
    throw;
  }
  return header;
}

std::vector<Payload> Channel::exchange(std::string_view call,
                                       const std::function<void(Round&)>& prepare) {
  check_in_touch();
  const bool on_host = backend()->on_host();
  Round round(size());
  const Bytes written = write_header(prepare_round(round, call, prepare));
  const Buffer received = swap_frames(write_frames(written, round.payloads_, on_host));
  const Frames frames = [&] {
    try {
      return Frames(received.get(), options_);
    } catch (const std::invalid_argument& error) {
      // The other ranks may have found nothing wrong, and gone on.
      failure_ = lost_touch(rank(), error);
      throw;
    }
  }();
  if (const auto found = compare_headers(frames.headers)) explain(*found, round.claims_);

  const Overflow overflow(round.payloads_, written.size(), on_host);
  Buffer messages;
  Buffer data;
  if ((frames.needs & Sizes::kHostTransfer) != 0)
    messages = transfer(/*on_device=*/false, overflow.host, frames.host_bytes);
  if ((frames.needs & Sizes::kDeviceTransfer) != 0 && !on_host)
    data = transfer(/*on_device=*/true, overflow.device, frames.device_bytes);
  return frames.payloads(received, messages, data, on_host);
}

}  // namespace samedraw::dp
