#include "collectives/group.h"

#include <cstdlib>

#include "base/fail.h"

namespace shoal {
namespace {

constexpr int most_ranks = 1024;

WeakTable<Group>& live_groups() {
  return per_process<WeakTable<Group>>();
}

}  // namespace

std::shared_ptr<Group> Group::form(Store& store, int rank, int size, GroupOptions options) {
  if (size < 1 || size > most_ranks) {
    fail(ErrorKind::invalid_argument, "a group has 1 to {} ranks, not {}", most_ranks, size);
  }
  if (rank < 0 || rank >= size) {
    fail(ErrorKind::invalid_argument, "there is no rank {} in a group of {}", rank, size);
  }
  const shm::Node* parent = options.parent != nullptr ? &options.parent->group_->node : nullptr;
  std::vector<int> outer_ranks;
  if (parent != nullptr) {
    const auto is_member = [&](int member) { return member >= 0 && member < parent->size(); };
    if (std::ssize(options.ranks_in_parent) != size ||
        !std::ranges::all_of(options.ranks_in_parent, is_member)) {
      fail(ErrorKind::invalid_argument, "ranks_in_parent must give each rank's rank in the parent");
    }
    for (const int member : options.ranks_in_parent) {
      outer_ranks.push_back(parent->outer_rank(member));
    }
  }

  const auto patrol = [&](bool is_ready) {
    if (options.check_interrupt) options.check_interrupt();
    if (parent == nullptr || is_ready) return;
    // Members that exited in good order may have done so because another died.
    const auto& members = options.ranks_in_parent;
    auto gone = std::ranges::find_if(members, [&](int member) { return parent->has_died(member); });
    const bool died = gone != members.end();
    if (!died)
      gone = std::ranges::find_if(members, [&](int m) { return !parent->peer(m)->is_alive(); });
    if (gone == members.end()) return;
    fail(ErrorKind::peer_lost, "{} of group \"{}\" {} before joining group \"{}\"",
         parent->name_of(*gone), parent->group_name(), died ? "died" : "exited", options.name);
  };
  shm::Membership membership = shm::meet({store, rank, size, options.name, options.timeout,
                                          parent != nullptr && parent->is_crowded(), patrol});

  // Peers take a process that ends without leaving its groups for one that was killed.
  [[maybe_unused]] static const int at_exit = std::atexit([] { Communicator::close_all(); });
  return live_groups().find_or(random_id(), [&] {
    return std::make_shared<Group>(std::move(membership), rank, std::move(outer_ranks),
                                   std::move(options));
  });
}

void Group::close_all(Milliseconds grace) {
  const auto deadline = deadline_after(grace);
  live_groups().for_each([&](Group& group) {
    group.close(std::chrono::duration_cast<Milliseconds>(deadline - Clock::now()));
  });
}

Group::Group(shm::Membership membership, int rank, std::vector<int> outer_ranks,
             GroupOptions options)
    : node(std::move(membership), rank, std::move(options.name), std::move(outer_ranks)),
      timeout(options.timeout),
      check_interrupt_(std::move(options.check_interrupt)),
      sends(node.size()),
      receives(node.size()) {}

GroupOptions Group::options() const {
  GroupOptions options;
  options.name = node.group_name();
  options.timeout = timeout;
  options.check_interrupt = check_interrupt_;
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
  if ((peer < 0 || peer >= node.size()) && (is_send || peer != any_source)) {
    fail(ErrorKind::invalid_argument, "{}: there is no rank {} in a group of {}",
         is_send ? "send" : "recv", peer, node.size());
  }
  return courier_.start(is_send, data, peer, tag, shared_from_this(), in_background);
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
    fail(cause.kind(), "group \"{}\" has failed and takes no more calls: {}", node.group_name(),
         cause.message());
  }
  if (node.has_left(node.rank())) throw closed_error();
}

Error Group::closed_error() const {
  return {ErrorKind::aborted, fmt::format("group \"{}\" has been closed", node.group_name())};
}

void Group::abort(const std::string& reason) {
  if (is_inherited()) fail_in_forked_child();
  node.report(
      {ErrorKind::aborted, fmt::format("{} aborted group \"{}\": {}", node.name_of(node.rank()),
                                       node.group_name(), reason)});
}

std::exception_ptr Group::close(Milliseconds grace) {
  if (is_inherited() || closing_.exchange(true)) return nullptr;
  // A job that closes its own group, as by calling exit(), cannot wait for itself.
  const bool inside_job = jobs_.is_my_turn();
  const auto deadline = deadline_after(grace);
  std::exception_ptr interrupt;
  try {
    if (inside_job || !jobs_.wait_until_idle(deadline) || !courier_.wait_for_sends(deadline)) {
      abort("it exited or left with calls unfinished");
    }
    if (!inside_job) jobs_.wait_until_idle(std::nullopt);
  } catch (...) {
    interrupt = std::current_exception();
  }
  courier_.close(closed_error());
  node.leave();
  if (!inside_job) pool_.stop();
  return interrupt;
}

}  // namespace shoal
