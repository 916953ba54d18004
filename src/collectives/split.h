#pragma once

#include "rendezvous/group/collective_bootstrap.h"
#include "shoal/communicator.h"

namespace shoal {

// The bootstrap of all the groups that one split makes, carried by collectives on their parent.
// Every rank of the parent must make the same number of those, so it must end with finish().
class SplitBootstrap final : public CollectiveBootstrap {
 public:
  // `members` are this rank's new group, or empty.
  SplitBootstrap(Communicator& parent, std::span<const int> members)
      : parent_(parent), members_(members) {}

  void finish();

 private:
  std::vector<std::string> exchange(const std::string& mine) override;

  Communicator& parent_;
  std::span<const int> members_;
  int shares_ = 0;
};

}  // namespace shoal
