#pragma once

#include "rendezvous/group/bootstrap.h"
#include "rendezvous/node/rendezvous.h"

namespace shoal {

// A bootstrap in the store, for ranks that have found that they do not all share memory. Its keys
// start with the name that rank 0 gave the discovery. Rank 0 collects each value and publishes the
// list.
class StoreBootstrap final : public Bootstrap {
 public:
  // Thrown on a rank that has answered the discovery of an earlier group, which was never finished.
  struct Stale {};

  StoreBootstrap(const shm::Rendezvous& rendezvous, Store& store, std::string discovery);

  std::vector<std::string> share(const std::string& mine) override;
  Store& store_for_node(int leader) override;
  void check_for_errors() override;

  // The store may live in rank 0's process, so rank 0 waits here until the others are done with it.
  void finish();
  // Tells the ranks that are waiting why this one gives up.
  void abandon(const Error& error);

 private:
  class PrefixStore final : public Store {
   public:
    PrefixStore(Store& store, std::string prefix) : store_(store), prefix_(std::move(prefix)) {}

    void set(const std::string& key, const std::string& value) override {
      store_.set(prefix_ + key, value);
    }
    std::optional<std::string> find(const std::string& key) override {
      return store_.find(prefix_ + key);
    }

   private:
    Store& store_;
    std::string prefix_;
  };

  std::vector<std::string> collect(const std::string& mine);
  std::string await_list();
  void check_health();
  void await_departures(Milliseconds timeout);

  const shm::Rendezvous& rendezvous_;
  Store& whole_store_;
  std::string discovery_;
  PrefixStore store_;
  std::optional<PrefixStore> node_store_;
  int turn_ = 0;
};

}  // namespace shoal
