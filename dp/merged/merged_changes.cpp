#include "dp/merged/merged_changes.h"

#include "runner/checks.h"

namespace samedraw::dp {
namespace {

// Throws the same kind of error with another message.
[[noreturn]] void rethrow_with(const std::exception& error, const std::string& message) {
  if (dynamic_cast<const std::invalid_argument*>(&error) != nullptr)
    refuse_as(error_type_of(error), message);
  throw std::runtime_error(escape_nuls(message));
}

}  // namespace

MergedChanges::MergedChanges(LockedRunner& runner, std::span<const ReceivedStep> steps,
                             OnError on_error)
    : runner_(runner), on_error_(on_error), errors_(steps.size()) {
  for (const auto phase :
       {&MergedChanges::remove, &MergedChanges::add, &MergedChanges::check_entries}) {
    for (std::size_t rank = 0; rank < steps.size(); ++rank) (this->*phase)(rank, steps[rank]);
  }
}

void MergedChanges::remove(std::size_t rank, const RankStep& step) {
  for (const std::string& id : step.removed) {
    attempt(rank, id, [&] {
      if (!contains(id)) refuse_unknown(id);
      is_present_[id] = false;
      removed_.push_back(id);
    });
  }
}

void MergedChanges::add(std::size_t rank, const RankStep& step) {
  const auto cannot_add = [](std::string_view id, std::string_view cause) {
    return concat("cannot add request '", id, "': ", cause);
  };
  for (const auto& refused : step.refused) {
    errors_[rank].erase(refused.first);
    attempt(rank, refused.first, [&] { refuse(cannot_add(refused.first, refused.second)); });
  }
  for (const NewRequest& request : step.added) {
    const std::string& id = request.req_id;
    errors_[rank].erase(id);  // An error of an earlier request with this id no longer counts.
    attempt(rank, id, [&] {
      const auto size = runner_.size() - std::ssize(removed_) + num_added_;
      check_new(id, contains(id), static_cast<int>(size), runner_.config());
      try {
        runner_.build(id, request.prompt_token_ids, request.params, request.output_token_ids);
      } catch (const std::exception& error) {
        rethrow_with(error, cannot_add(id, error.what()));
      }
      is_present_[id] = true;
      ++num_added_;
    });
  }
}

void MergedChanges::check_entries(std::size_t rank, const RankStep& step) {
  for (std::size_t i = 0; i < step.req_ids.size(); ++i) {
    const OwnedReqId& id = step.req_ids[i];
    if (!id || errors_[rank].contains(*id)) continue;
    attempt(rank, *id, [&] {
      if (!contains(*id)) refuse_unknown(*id);
      if (!listed_.insert(*id).second) refuse("request '", *id, "' is repeated in req_ids");
      if (i < step.draft_token_ids.size())
        check_token_ids("draft_token_ids", step.draft_token_ids[i], runner_.config().vocab_size);
    });
  }
}

void MergedChanges::attempt(std::size_t rank, std::string_view id,
                            const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (on_error_ == OnError::raise)
      rethrow_with(error, concat("in the requests of rank ", rank, ": ", error.what()));
    errors_[rank].emplace(id, error.what());
  }
}

bool MergedChanges::contains(std::string_view id) const {
  const auto found = is_present_.find(id);
  return found == is_present_.end() ? runner_.contains(id) : found->second;
}

}  // namespace samedraw::dp
