#include "collectives/split.h"

#include <array>

#include "rendezvous/group/formation.h"

namespace shoal {

std::vector<std::string> SplitBootstrap::exchange(const std::string& mine) {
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

void SplitBootstrap::finish() {
  share_leader_addresses();
  while (shares_ < 1 + (parent_.nodes() > 1 ? shares_to_derive : 0)) exchange("");
}

}  // namespace shoal
