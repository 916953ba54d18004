// A Communicator's life cycle, jobs and messages. The collectives are in communicator_calls.cpp.

#include "shoal/communicator.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "collectives/group.h"

namespace shoal {
namespace {

// Carries each new group's invitation over the parent. Forming a group takes one value, set by
// its rank 0 before it waits for anyone, so one all_gather serves all colors at once.
class SplitStore final : public Store {
 public:
  SplitStore(Communicator& parent, int host) : parent_(parent), host_(host) {}

  void set(const std::string& key, const std::string& value) override {
    key_ = key;
    share(key + '\n' + value);
  }

  std::optional<std::string> find(const std::string& key) override {
    share("");
    if (key != key_) return std::nullopt;
    return value_;
  }

  // Every rank of the parent must get here, whether it joins a group or not.
  void share(const std::string& mine) {
    if (std::exchange(shared_, true)) return;
    std::vector<char> own(width);
    mine.copy(own.data(), width - 1);
    std::vector<char> all(width * parent_.size());
    parent_.all_gather(own, all);
    const std::string entry = &all[width * host_];
    key_ = entry.substr(0, entry.find('\n'));
    value_ = entry.substr(entry.find('\n') + 1);
  }

 private:
  static constexpr std::size_t width = 512;

  Communicator& parent_;
  int host_;
  bool shared_ = false;
  std::string key_;
  std::string value_;
};

Output unwritten(Input data) {
  return {const_cast<std::byte*>(data.data), data.count, data.type};
}

}  // namespace

Communicator::Communicator(Store& store, int rank, int size, GroupOptions options)
    : Communicator(Group::form(store, rank, size, std::move(options)), true) {}

Communicator::Communicator(std::shared_ptr<Group> group, bool owner)
    : group_(std::move(group)), owner_(owner) {}

Communicator::Communicator(Communicator&& other) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  Communicator taken(std::move(other));
  std::swap(group_, taken.group_);
  std::swap(owner_, taken.owner_);
  return *this;
}

Communicator::~Communicator() {
  if (!group_ || !owner_) return;
  group_->close(default_grace);
  // A forked child has the group's locks and thread handles but not its threads, so it keeps the
  // group from being destroyed.
  if (group_->is_inherited()) per_process<std::vector<std::shared_ptr<Group>>>().push_back(group_);
}

int Communicator::rank() const {
  return group_->node.rank();
}

int Communicator::size() const {
  return group_->node.size();
}

void Communicator::send(Input data, int destination, int tag) {
  Work(group_->start_message(true, unwritten(data), destination, tag, false)).wait();
}

int Communicator::recv(Output data, int source, int tag) {
  const Work work(group_->start_message(false, data, source, tag, false));
  work.wait();
  return work.source();
}

Work Communicator::isend(Input data, int destination, int tag) {
  return Work(group_->start_message(true, unwritten(data), destination, tag, true));
}

Work Communicator::irecv(Output data, int source, int tag) {
  return Work(group_->start_message(false, data, source, tag, true));
}

Work Communicator::submit(Job job, JobOptions options) {
  return group_->submit(std::move(job), std::move(options));
}

void Communicator::run(const Job& job, const JobOptions& options) {
  group_->in_turn(options, [&] { job(*this); });
}

std::optional<Communicator> Communicator::split(int color, int key, const std::string& name) {
  std::optional<Communicator> child;
  group_->in_turn({std::nullopt, "split"}, [&] {
    std::vector<int> choices(2 * static_cast<std::size_t>(size()));
    all_gather(std::array{color, key}, choices);
    const auto choice = [&](int rank) { return std::span(choices).subspan(2L * rank, 2); };

    GroupOptions options = group_->options();
    options.name += "/" + (name.empty() ? fmt::format("{}.{}", calls(), color) : name);
    options.parent = this;
    std::vector<int>& members = options.ranks_in_parent;
    for (int rank = 0; rank < size(); ++rank) {
      if (choice(rank)[0] == color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int rank) { return choice(rank)[1]; });

    SplitStore store(*this, members.front());
    if (color >= 0) {
      const auto new_rank = static_cast<int>(std::ranges::find(members, rank()) - members.begin());
      child.emplace(store, new_rank, static_cast<int>(members.size()), options);
    }
    store.share("");
  });
  return child;
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  group_->timeout = timeout;
}

std::uint64_t Communicator::calls() const {
  return group_->rounds.calls();
}

std::optional<Error> Communicator::failure() const {
  if (!group_->node.has_failed()) return std::nullopt;
  return group_->node.failure();
}

void Communicator::abort(const std::string& reason) {
  group_->abort(reason);
}

void Communicator::close(std::chrono::milliseconds grace) {
  if (const auto interrupt = group_->close(grace)) std::rethrow_exception(interrupt);
}

void Communicator::close_all(std::chrono::milliseconds grace) {
  Group::close_all(grace);
}

}  // namespace shoal
