#include "samedraw/dp/group.h"

#include "dp/group/channel.h"

namespace samedraw::dp {

Group::Group(GroupOptions options) : channel_(std::make_unique<Channel>(std::move(options))) {}

// Outputs keep the backend, and must not keep its working memory too.
Group::~Group() { backend()->trim(); }

int Group::rank() const { return channel_->rank(); }
int Group::size() const { return channel_->size(); }
const std::shared_ptr<Backend>& Group::backend() const { return channel_->backend(); }
const Traffic& Group::traffic() const { return channel_->traffic_; }
void* Group::stream() const { return channel_->stream_; }

void Group::set_stream(void* stream) {
  channel_->stream_ = stream;
  backend()->set_stream(stream);
}

void Group::abandon(std::string_view error, Status status, std::string_view error_type) {
  channel_->abandon(error, status, error_type);
}

}  // namespace samedraw::dp
