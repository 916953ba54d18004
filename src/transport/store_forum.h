#pragma once

#include "transport/forum.h"
#include "transport/shm/rendezvous.h"

namespace shoal {

// A forum in the store, for ranks that have found that they do not all share memory. Its keys start
// with the name that rank 0 gave the census. Rank 0 collects each value and publishes the list.
class StoreForum final : public Forum {
 public:
  // Thrown on a rank that has answered the census of an earlier group, which was never finished.
  struct Stale {};

  StoreForum(const shm::Rendezvous& rendezvous, Store& store, std::string census);

  std::vector<std::string> share(const std::string& mine) override;
  Store& store_for_node(int leader) override;
  void check_for_errors() override;

  // The store may live in rank 0's process, so rank 0 waits here until the others are done with it.
  void adjourn();
  // Tells the ranks that are waiting why this one gives up.
  void abandon(const Error& error);

 private:
  class Corner final : public Store {
   public:
    Corner(Store& store, std::string prefix) : store_(store), prefix_(std::move(prefix)) {}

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
  void patrol();
  void await_departures(Milliseconds patience);

  const shm::Rendezvous& rendezvous_;
  Store& whole_store_;
  std::string census_;
  Corner store_;
  std::optional<Corner> node_store_;
  int turn_ = 0;
};

}  // namespace shoal
