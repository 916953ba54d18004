#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shoal/array.h"
#include "shoal/error.h"
#include "shoal/reduction.h"
#include "shoal/stats.h"
#include "shoal/store.h"
#include "shoal/wire.h"
#include "shoal/work.h"

namespace shoal {

class Communicator;
class Group;

inline constexpr int any_source = -1;

struct GroupOptions {
  /// Names the group in errors.
  std::string name = "default";

  /// How long a rank waits for a live peer, both while the group forms and in each call.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);

  /// Called on a waiting caller's thread about 20 times a second. To end the wait, throw: the
  /// exception reaches the caller, and the group fails.
  std::function<void()> check_interrupt;

  /// Called in the same way on the main thread, just before check_interrupt, while its wait is
  /// deadlocked with a peer's in another call. It may use any other group, and so make the call
  /// that the peer waits for. If the deadlock stands for 3 s, both groups fail with
  /// ErrorKind::mismatch.
  std::function<void()> on_deadlock;

  /// For a group made from members of another: that group, and each member's rank in it. Forming
  /// then fails at once if a member has died, and errors give both of a member's ranks.
  const Communicator* parent = nullptr;
  std::vector<int> ranks_in_parent;
};

struct JobOptions {
  /// Replaces the group's timeout for this job.
  std::optional<std::chrono::milliseconds> timeout;

  /// Anything else that the ranks must agree on. It is checked with each of the job's calls.
  std::string label;
};

/// One rank's end of a group.
///
/// Every rank must make the same collective calls in the same order. Each call is checked, and
/// ranks that disagree all throw before any output is written. Once a call has failed for any
/// reason but arguments that were invalid on all ranks, the group refuses further calls.
///
/// Any thread may call. Inputs and outputs may overlap in any way; the usual in-place forms (the
/// same array, or this rank's own part of the larger one) cost no extra copy, except that an
/// all_to_all across nodes copies its input. Where a call takes
/// a list, it has one array per rank, and the lengths may differ.
class Communicator {
 public:
  using Job = std::function<void(Communicator&)>;

  static constexpr std::chrono::seconds default_grace{10};

  /// Forms a group. Returns when all `size` ranks, processes or threads, have joined.
  Communicator(Store& store, int rank, int size, GroupOptions options = {});

  Communicator(Communicator&& other) noexcept;
  Communicator& operator=(Communicator&& other) noexcept;

  /// As close(), but throws nothing.
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  /// A node is the ranks that can share memory. Nodes are numbered in the order of their first
  /// ranks.
  [[nodiscard]] int nodes() const;
  [[nodiscard]] int node_of(int rank) const;

  /// "shm", or UCX's transport and device, such as "tcp/eth0" or "rc_mlx5/mlx5_0:1".
  [[nodiscard]] std::string transport_to(int rank) const;

  /// This rank's bytes, time and waiting, by peer. It works on a failed or closed group too.
  [[nodiscard]] Stats stats() const;
  /// The sum of all ranks' stats(), in which any rank may be the straggler. Collective.
  [[nodiscard]] Stats group_stats();
  /// Starts this rank's stats() again from zero.
  void reset_stats();

  void barrier();
  void broadcast(Output data, int root);

  void all_reduce(Input input, Output output, Reduction reduction = {}, const Wire& wire = {});
  void all_reduce(Output data, Reduction reduction = {}) { all_reduce(data, data, reduction); }

  /// `output` is used on the root alone.
  void reduce(Input input, Output output, int root, Reduction reduction = {});

  void reduce_scatter(Input input, Output output, Reduction reduction = {}, const Wire& wire = {});
  void reduce_scatter(std::span<const Input> inputs, Output output, Reduction reduction = {},
                      const Wire& wire = {});

  void all_gather(Input input, Output output, const Wire& wire = {});
  void all_gather(Input input, std::span<const Output> outputs);

  /// An all_gather in place, for memory that all ranks of a node have mapped: each part is written
  /// once per node.
  void all_gather_shared(Output parts);
  /// The same, with this rank's part in memory of its own.
  void all_gather_shared(Input input, Output parts, const Wire& wire = {});

  /// The outputs are used on the root alone.
  void gather(Input input, Output output, int root);
  void gather(Input input, std::span<const Output> outputs, int root);

  /// The inputs are used on the root alone.
  void scatter(Input input, Output output, int root);
  void scatter(std::span<const Input> inputs, Output output, int root);

  void all_to_all(Input input, Output output);
  void all_to_all(std::span<const Input> inputs, std::span<const Output> outputs);

  /// Messages are independent of collectives. Those with the same sender and tag arrive in order.
  /// A send is done once a receive of the same type and count has accepted it.
  void send(Input data, int destination, int tag = 0);
  /// Returns the sender's rank, for receives from `any_source`.
  int recv(Output data, int source, int tag = 0);
  Work isend(Input data, int destination, int tag = 0);
  Work irecv(Output data, int source, int tag = 0);

  /// Makes any collective, or several, asynchronous:
  ///
  ///     Work work = comm.submit([&](Communicator& c) { c.all_reduce(gradients); });
  ///
  /// Jobs and blocking collectives run one at a time, in the order they were issued. A job that
  /// throws an exception of its own fails the group, since its peers would wait in vain.
  Work submit(Job job, JobOptions options = {});

  /// As submit(job).wait(), on the caller's thread.
  void run(const Job& job, const JobOptions& options = {});

  /// Stands in for a collective whose arguments the caller found invalid, so that ranks that did
  /// make the call are told why. Throws `reason`. The group survives if all ranks reject the call.
  [[noreturn]] void reject(const std::string& reason);

  /// Forms one group from the ranks of each color, ordered by key and then by rank. Collective.
  /// Ranks with a negative color get none.
  std::optional<Communicator> split(int color, int key = 0, const std::string& name = "");

  /// As split(), for a group that does some of this one's work, such as a library's private copy.
  /// Its calls count in this group's stats() too.
  Communicator split_part(int color, const std::string& name = "");

  void set_timeout(std::chrono::milliseconds timeout);

  /// How many collectives this rank has started.
  [[nodiscard]] std::uint64_t calls() const;

  /// What made the group fail, if it has.
  [[nodiscard]] std::optional<Error> failure() const;

  /// Fails the group on all ranks, ending every wait.
  void abort(const std::string& reason);

  /// Leaves the group. Unfinished jobs and sends get `grace` to finish, and are then cancelled.
  /// An interrupt cancels them at once, and is thrown when the group has been left.
  void close(std::chrono::milliseconds grace = default_grace);

  /// Closes every group of this process. Runs by itself at exit().
  static void close_all(std::chrono::milliseconds grace = default_grace);

 private:
  friend class Group;

  Communicator(std::shared_ptr<Group> group, bool owner);

  std::shared_ptr<Group> group_;
  bool owner_;  // False in the handle that a job gets.
};

}  // namespace shoal
