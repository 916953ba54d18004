#pragma once

#include <memory>

#include "collectives/collectives.h"
#include "collectives/node/rounds.h"
#include "collectives/p2p/message_progress.h"
#include "collectives/progress/job_queue.h"
#include "collectives/progress/uninterruptible.h"
#include "rendezvous/group/formation.h"
#include "shoal/communicator.h"

namespace shoal {

class Accumulator;

// Arguments that every rank found invalid: the one error that leaves a group usable.
struct Rejection : Error {
  using Error::Error;
};

// The parts behind a Communicator, and their life cycle.
class Group : public std::enable_shared_from_this<Group> {
 public:
  static std::shared_ptr<Group> form(Store& store, int rank, int size, GroupOptions options);

  static Communicator form_through(Bootstrap& bootstrap, int rank, int size, GroupOptions options);

  // For a group whose `options` have a parent, over which `bootstrap` runs.
  static std::shared_ptr<Group> derive(Bootstrap& bootstrap, int rank, GroupOptions options);

  // Closes every group of the process.
  static void close_all(Milliseconds grace);

  static Group& of(const Communicator& comm) { return *comm.group_; }
  // The process's groups, closed ones included.
  static std::vector<std::shared_ptr<Group>> all();

  Group(Transports formed, GroupOptions options);
  ~Group();

  // Runs `body`, which makes collective calls, in this rank's order of calls.
  template <class Body>
  void in_turn(const JobOptions& options, const Body& body) {
    check_caller();
    if (jobs_.is_my_turn()) return body();
    const JobQueue::Turn turn(jobs_);
    perform(options, body);
  }

  Work submit(Communicator::Job job, JobOptions options);

  std::shared_ptr<Operation> start_message(bool is_send, Output data, int peer, int tag,
                                           bool in_background);

  void abort(const std::string& reason);
  // Returns the interrupt that cut the grace short, if one did. The group is closed either way.
  std::exception_ptr close(Milliseconds grace);

  [[nodiscard]] bool is_inherited() const { return fork_depth_ != fork_depth(); }

  [[nodiscard]] bool is_idle() const { return jobs_.is_idle(); }
  [[nodiscard]] const Waiter& waiter() const { return waiter_; }

  // What a group made from this one starts with.
  [[nodiscard]] GroupOptions options() const;

  const Transports transports;
  shm::Node& node = *transports.node;
  Network* const network = transports.network.get();
  const RankMap& rank_map = node.rank_map();
  const std::uint64_t id;  // The same on all ranks.
  const std::vector<int> ranks_in_parent;
  std::atomic<Milliseconds> timeout;
  std::function<void()> prepare_to_close_last;  // See close_last.h.
  Meter meter{rank_map.rank(), rank_map.size(), network != nullptr};
  const std::shared_ptr<Accumulator> accumulator = open_accumulator();

 private:
  std::function<void()> check_interrupt_;
  std::function<void()> on_deadlock_;
  Waiter waiter_{*this, node, network, check_interrupt_, on_deadlock_};

 public:
  // For the holder of the turn.
  Rounds rounds{node, network, waiter_, meter};
  const std::unique_ptr<Collectives> collectives;
  std::vector<Input> sends;
  std::vector<Output> receives;

 private:
  template <class Form>
  static std::shared_ptr<Group> form_with(int rank, int size, GroupOptions options,
                                          const Form& form);

  // Throws if one of `members` cannot come to a new group.
  void check_members(std::span<const int> members, const std::string& new_name, bool is_slow) const;

  template <class Body>
  void perform(const JobOptions& options, const Body& body) {
    check_usable();
    rounds.set_terms(options.timeout.value_or(timeout.load(std::memory_order_relaxed)),
                     options.label);
    try {
      body();
    } catch (const Rejection&) {
      throw;
    } catch (const std::exception& error) {
      abort(error.what());
      throw;
    } catch (...) {
      abort("an exception");
      throw;
    }
  }

  std::shared_ptr<Accumulator> open_accumulator();
  void check_caller() const;
  void check_usable() const;
  [[nodiscard]] Error closed_error() const;

  std::uint64_t fork_depth_ = fork_depth();
  std::atomic<bool> closing_ = false;
  ThreadPool pool_;
  JobQueue jobs_{pool_, waiter_};
  MessageProgress message_progress_{node, network, pool_, waiter_, meter, timeout};
};

}  // namespace shoal
