#pragma once

#include "transport/forum.h"

namespace shoal {

// A forum that is carried by an all-gather, which every rank must make equally often.
//
// Meeting on a node takes one value, the invitation, which its leader sets before it waits for
// anyone. So one exchange serves all nodes. A rank that is alone on its node has no use for it, and
// makes it before its next share.
class CollectiveForum : public Forum, Store {
 public:
  std::vector<std::string> share(const std::string& mine) final;
  Store& store_for_node(int leader) final;

 protected:
  // Makes the exchange of invitations, if it is due.
  void share_invitations(const std::string& mine = "");

 private:
  virtual std::vector<std::string> exchange(const std::string& mine) = 0;

  void set(const std::string& key, const std::string& value) final;
  std::optional<std::string> find(const std::string& key) final;

  bool invitations_are_due_ = false;
  int leader_ = 0;
  std::vector<std::string> invitation_;  // Its key and its value.
};

}  // namespace shoal
