#pragma once

#include "rendezvous/group/bootstrap.h"

namespace shoal {

// A bootstrap that is carried by an all-gather, which every rank must make equally often.
//
// Meeting on a node takes one value, the leader address, which its leader sets before it waits for
// anyone. So one exchange serves all nodes. A rank that is alone on its node has no use for it, and
// makes it before its next share.
class CollectiveBootstrap : public Bootstrap, Store {
 public:
  std::vector<std::string> share(const std::string& mine) final;
  Store& store_for_node(int leader) final;

 protected:
  // Makes the exchange of leader addresses, if it is due.
  void share_leader_addresses(const std::string& mine = "");

 private:
  virtual std::vector<std::string> exchange(const std::string& mine) = 0;

  void set(const std::string& key, const std::string& value) final;
  std::optional<std::string> find(const std::string& key) final;

  bool leader_addresses_are_due_ = false;
  int leader_ = 0;
  std::vector<std::string> leader_address_;  // Its key and its value.
};

}  // namespace shoal
