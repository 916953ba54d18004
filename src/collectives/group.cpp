#include "collectives/group.h"

#include <cstdlib>

#include "base/fail.h"
#include "base/settings.h"
#include "collectives/close_last.h"
#include "collectives/cluster/cluster_collectives.h"
#include "rendezvous/group/discovery.h"

namespace shoal {
namespace {

constexpr int most_ranks = 65536;

std::unique_ptr<Collectives> make_collectives(shm::Node& node, Network* network, Rounds& rounds) {
  if (network == nullptr) return std::make_unique<NodeCollectives>(node, rounds);
  if (node.rank_map().nodes() > Handshake::most_nodes) {
    fail(ErrorKind::invalid_argument, "a group spans at most {} nodes, not {}",
         Handshake::most_nodes, node.rank_map().nodes());
  }
  return std::make_unique<ClusterCollectives>(node, *network, rounds);
}

// The number is all that is shared, so it needs no ordering.
std::uint64_t agree_on_id(const shm::Node& node, Network* network) {
  if (network != nullptr) return network->token();
  std::uint64_t drawn = 0;
  const std::uint64_t mine = random_id() | 1;
  auto& id = node.segment().common().group_id;
  return id.compare_exchange_strong(drawn, mine, std::memory_order_relaxed) ? mine : drawn;
}

WeakTable<Group>& live_groups() {
  return per_process<WeakTable<Group>>();
}

}  // namespace

template <class Form>
std::shared_ptr<Group> Group::form_with(int rank, int size, GroupOptions options,
                                        const Form& form) {
  if (size < 1 || size > most_ranks) {
    fail(ErrorKind::invalid_argument, "a group has 1 to {} ranks, not {}", most_ranks, size);
  }
  if (rank < 0 || rank >= size) {
    fail(ErrorKind::invalid_argument, "there is no rank {} in a group of {}", rank, size);
  }
  const Group* parent = options.parent != nullptr ? options.parent->group_.get() : nullptr;
  if (parent == nullptr) check_settings();
  std::vector<int> outer_ranks;
  if (parent != nullptr) {
    const auto is_member = [&](int member) {
      return member >= 0 && member < parent->rank_map.size();
    };
    if (std::ssize(options.ranks_in_parent) != size ||
        !std::ranges::all_of(options.ranks_in_parent, is_member)) {
      fail(ErrorKind::invalid_argument, "ranks_in_parent must give each rank's rank in the parent");
    }
    for (const int member : options.ranks_in_parent) {
      outer_ranks.push_back(parent->rank_map.outer_rank(member));
    }
  }

  const auto start = Clock::now();
  const auto slow_after = deadline_after(std::chrono::seconds(1), start);
  const auto check_health = [&](bool is_ready) {
    if (options.check_interrupt && UninterruptibleSection::allows_interrupt(start)) {
      options.check_interrupt();
    }
    if (parent == nullptr || is_ready) return;
    parent->check_members(options.ranks_in_parent, options.name, Clock::now() > slow_after);
  };
  const Formation formation{{rank,
                             size,
                             options.name,
                             options.timeout,
                             parent != nullptr && parent->node.is_crowded(),
                             parent != nullptr ? parent->rank_map.node() : split_label(rank, size),
                             {},
                             check_health},
                            std::move(outer_ranks),
                            last_call_of};
  Transports transports = form(formation, options);

  // Peers take a process that ends without leaving its groups for one that was killed.
  [[maybe_unused]] static const int at_exit = std::atexit([] { Communicator::close_all(); });
  return live_groups().find_or(random_id(), [&] {
    return std::make_shared<Group>(std::move(transports), std::move(options));
  });
}

std::shared_ptr<Group> Group::form(Store& store, int rank, int size, GroupOptions options) {
  return form_with(rank, size, std::move(options), [&](const Formation& formation, auto&) {
    return form_transports(formation, store);
  });
}

Communicator Group::form_through(Bootstrap& bootstrap, int rank, int size, GroupOptions options) {
  const auto form = [&](const Formation& formation, auto&) {
    return form_transports(formation, bootstrap, std::nullopt);
  };
  return {form_with(rank, size, std::move(options), form), true};
}

std::shared_ptr<Group> Group::derive(Bootstrap& bootstrap, int rank, GroupOptions options) {
  const auto size = static_cast<int>(options.ranks_in_parent.size());
  return form_with(rank, size, std::move(options), [&](const Formation& formation, auto& given) {
    return derive_transports(formation, bootstrap, given.parent->group_->transports,
                             given.ranks_in_parent);
  });
}

// Members that exited in good order may have done so because another died, so deaths come first.
void Group::check_members(std::span<const int> members, const std::string& new_name,
                          bool is_slow) const {
  const auto check = [&](const char* fate, const auto& has_met_it) {
    const auto gone = std::ranges::find_if(members, has_met_it);
    if (gone == members.end()) return;
    fail(ErrorKind::peer_lost, "{} of group \"{}\" {} before joining group \"{}\"",
         rank_map.name_of(*gone), rank_map.group_name(), fate, new_name);
  };
  // This rank may be gone before its watchdog has told the other nodes.
  if (const auto death = network != nullptr ? node.find_death() : std::nullopt) node.report(*death);
  const int dead_rank = node.has_failed() ? node.failure().dead_rank() : -1;
  check("died", [&](int member) {
    return member == dead_rank ||
           (rank_map.is_local(member) && node.has_died(rank_map.local_rank(member)));
  });
  // Asking about a rank on another node costs a connection, so each asks only about the next.
  const auto place = std::ranges::find(members, rank_map.rank()) - members.begin();
  const int next = members[(place + 1) % members.size()];
  check("exited", [&](int member) {
    // The news of a death on another node takes a moment.
    if (network != nullptr && !is_slow) return false;
    if (rank_map.is_local(member)) return !node.peer(rank_map.local_rank(member))->is_alive();
    return member == next && network->is_gone(member);
  });
}

void Group::close_all(Milliseconds grace) {
  const auto deadline = deadline_after(grace);
  const auto close = [&](Group& group) {
    group.close(std::chrono::duration_cast<Milliseconds>(deadline - Clock::now()));
  };
  live_groups().for_each([&](Group& group) {
    if (!group.prepare_to_close_last) close(group);
  });
  live_groups().for_each([](Group& group) {
    if (group.prepare_to_close_last) group.prepare_to_close_last();
  });
  live_groups().for_each(close);
}

void close_last(Communicator& comm, std::function<void()> prepare) {
  Group::of(comm).prepare_to_close_last = std::move(prepare);
}

std::vector<std::shared_ptr<Group>> Group::all() {
  std::vector<std::shared_ptr<Group>> groups;
  live_groups().for_each([&](Group& group) { groups.push_back(group.shared_from_this()); });
  return groups;
}

Group::Group(Transports formed, GroupOptions options)
    : transports(std::move(formed)),
      id(agree_on_id(node, network)),
      ranks_in_parent(std::move(options.ranks_in_parent)),
      timeout(options.timeout),
      check_interrupt_(std::move(options.check_interrupt)),
      on_deadlock_(std::move(options.on_deadlock)),
      collectives(make_collectives(node, network, rounds)),
      sends(rank_map.size()),
      receives(rank_map.size()) {}

GroupOptions Group::options() const {
  GroupOptions options;
  options.name = node.group_name();
  options.timeout = timeout;
  options.check_interrupt = check_interrupt_;
  options.on_deadlock = on_deadlock_;
  return options;
}

Work Group::submit(Communicator::Job job, JobOptions options) {
  check_caller();
  auto task = [this, job = std::move(job), options = std::move(options)] {
    Communicator handle(shared_from_this(), false);
    perform(options, [&] { job(handle); });
  };
  return Work(jobs_.submit(std::move(task), shared_from_this()));
}

std::shared_ptr<Operation> Group::start_message(bool is_send, Output data, int peer, int tag,
                                                bool in_background) {
  check_caller();
  check_usable();
  if ((peer < 0 || peer >= rank_map.size()) && (is_send || peer != any_source)) {
    fail(ErrorKind::invalid_argument, "{}: there is no rank {} in a group of {}",
         is_send ? "send" : "recv", peer, rank_map.size());
  }
  return message_progress_.start(is_send, data, peer, tag, shared_from_this(), in_background);
}

void Group::check_caller() const {
  if (is_inherited()) fail_in_forked_child();
  if (waiter_.is_checking_interrupt()) {
    fail(ErrorKind::invalid_argument,
         "a signal handler cannot use group \"{}\" while the call that it interrupted waits",
         node.group_name());
  }
}

void Group::check_usable() const {
  if (node.has_failed()) {
    const Error cause = node.failure();
    throw Error(cause.kind(),
                std::format("group \"{}\" has failed and takes no more calls: {}",
                            node.group_name(), cause.message()),
                cause.dead_rank());
  }
  if (node.has_left(node.rank())) throw closed_error();
}

Error Group::closed_error() const {
  return {ErrorKind::aborted, std::format("group \"{}\" has been closed", node.group_name())};
}

void Group::abort(const std::string& reason) {
  if (is_inherited()) fail_in_forked_child();
  node.abort(reason);
}

std::exception_ptr Group::close(Milliseconds grace) {
  if (is_inherited() || closing_.exchange(true)) return nullptr;
  // A job that closes its own group, as by calling exit(), cannot wait for itself.
  const bool inside_job = jobs_.is_my_turn();
  const auto deadline = deadline_after(grace);
  std::exception_ptr interrupt;
  try {
    if (inside_job || !jobs_.wait_until_idle(deadline) ||
        !message_progress_.wait_for_sends(deadline)) {
      abort("it exited or left with calls unfinished");
    }
    if (!inside_job) jobs_.wait_until_idle(std::nullopt);
  } catch (...) {
    interrupt = std::current_exception();
  }
  message_progress_.close(closed_error());
  node.leave();
  if (network != nullptr) network->shut_down();
  if (!inside_job) pool_.stop();
  return interrupt;
}

}  // namespace shoal
