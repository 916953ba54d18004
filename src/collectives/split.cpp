#include "collectives/split.h"

#include <algorithm>
#include <array>

#include "transport/formation.h"

namespace shoal {

std::vector<std::string> SplitForum::share(const std::string& mine) {
  ++shares_;
  std::vector<std::uint64_t> lengths(parent_.size());
  parent_.all_gather(std::array<std::uint64_t, 1>{mine.size()}, lengths);
  std::vector<std::string> all;
  all.reserve(lengths.size());
  std::vector<Output> outputs;
  for (const std::uint64_t length : lengths) outputs.emplace_back(all.emplace_back(length, '\0'));
  parent_.all_gather(mine, outputs);

  std::vector<std::string> of_members;
  for (const int member : members_) of_members.push_back(std::move(all[member]));
  return of_members;
}

Store& SplitForum::store_for_node(int leader) {
  leader_ = leader;
  // A rank that is alone on its node has no use for the store.
  const auto is_neighbour = [&](int member) {
    return parent_.node_of(member) == parent_.node_of(parent_.rank());
  };
  if (std::ranges::count_if(members_, is_neighbour) == 1) share_invitations("");
  return *this;
}

void SplitForum::share_invitations(const std::string& mine) {
  if (shares_ != 0) return;
  const std::vector<std::string> all = share(mine);
  if (!all.empty()) invitation_ = unpack(all[leader_]);
}

void SplitForum::set(const std::string& key, const std::string& value) {
  share_invitations(pack({key, value}));
}

std::optional<std::string> SplitForum::find(const std::string& key) {
  share_invitations("");
  if (invitation_.empty() || invitation_[0] != key) return std::nullopt;
  return invitation_[1];
}

void SplitForum::finish() {
  share_invitations("");
  while (parent_.nodes() > 1 && shares_ < 1 + shares_to_derive) share("");
}

}  // namespace shoal
