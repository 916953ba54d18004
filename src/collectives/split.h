#pragma once

#include "shoal/communicator.h"
#include "transport/collective_forum.h"

namespace shoal {

// The forum of all the groups that one split makes, carried by collectives on their parent. Every
// rank of the parent must make the same number of those, so it must end with finish().
class SplitForum final : public CollectiveForum {
 public:
  // `members` are this rank's new group, or empty.
  SplitForum(Communicator& parent, std::span<const int> members)
      : parent_(parent), members_(members) {}

  void finish();

 private:
  std::vector<std::string> exchange(const std::string& mine) override;

  Communicator& parent_;
  std::span<const int> members_;
  int shares_ = 0;
};

}  // namespace shoal
