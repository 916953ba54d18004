#pragma once

#include <functional>
#include <memory>

#include "base/clock.h"
#include "shoal/store.h"

namespace shoal {

// Gives a timeout and interrupts to a store whose calls block for as long as its server is stopped
// or cut off, as those of torch's TCPStore do. Each call runs on a thread, which is left behind if
// the wait is given up. Later calls then fail at once.
class TimedStore final : public Store {
 public:
  TimedStore(std::shared_ptr<Store> store, Milliseconds timeout,
             std::function<void()> check_interrupt)
      : store_(std::move(store)), timeout_(timeout), check_interrupt_(std::move(check_interrupt)) {}

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> find(const std::string& key) override;
  std::optional<std::string> host() override { return store_->host(); }

 private:
  using Answer = std::optional<std::string>;

  Answer ask(std::function<Answer()> question);

  std::shared_ptr<Store> store_;
  Milliseconds timeout_;
  std::function<void()> check_interrupt_;
  bool is_stuck_ = false;
};

}  // namespace shoal
