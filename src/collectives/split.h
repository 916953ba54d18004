#pragma once

#include "shoal/communicator.h"
#include "transport/forum.h"

namespace shoal {

// The forum of all the groups that one split makes, carried by collectives on their parent. Every
// rank of the parent must make the same number of those, so it must end with finish().
class SplitForum final : public Forum, Store {
 public:
  // `members` are this rank's new group, or empty.
  SplitForum(Communicator& parent, std::span<const int> members)
      : parent_(parent), members_(members) {}

  std::vector<std::string> share(const std::string& mine) override;
  Store& store_for_node(int leader) override;

  void finish();

 private:
  // Meeting on a node takes one value, which its leader sets before it waits for anyone. So one
  // share serves all nodes of all colors.
  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> find(const std::string& key) override;
  void share_invitations(const std::string& mine);

  Communicator& parent_;
  std::span<const int> members_;
  int leader_ = 0;
  int shares_ = 0;
  std::vector<std::string> invitation_;  // Its key and its value.
};

}  // namespace shoal
