// The backend's life cycle. Its calls are in backend_calls.cpp.

#include "backend/backend.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "collectives/api.h"
#include "errors.h"
#include "rendezvous/api.h"

namespace shoal::torch_binding {
namespace {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10d::Store& store)
      : store_(c10::intrusive_ptr<c10d::Store>::reclaim_copy(&store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }

  std::optional<std::string> find(const std::string& key) override {
    if (!store_->check({key})) return std::nullopt;
    return store_->get_to_str(key);
  }

  std::optional<std::string> host() override {
    auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store_.get());
    const auto inner = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : nullptr;
    const auto* tcp = dynamic_cast<const c10d::TCPStore*>(inner ? inner.get() : store_.get());
    return tcp != nullptr ? std::optional(tcp->getHost()) : std::nullopt;
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

Communicator join(c10d::Store& torch_store, int rank, int size, GroupOptions options) {
  options.check_interrupt = check_python_interrupt;
  options.on_deadlock = run_python_signal_handlers;
  const auto plain = std::make_shared<TorchStore>(torch_store);
  TimedStore timed(plain, options.timeout, [start = Clock::now()] {
    if (UninterruptibleSection::allows_interrupt(start)) check_python_interrupt();
  });
  Store& store = plain->host() ? static_cast<Store&>(timed) : *plain;
  return translating_errors([&] { return Communicator(store, rank, size, std::move(options)); });
}

// A template, since older versions of torch pass no description.
template <class Options>
std::string group_name(const Options& options) {
  if constexpr (requires { options.group_desc; }) {
    if (options.group_desc != "undefined") return options.group_desc;
  }
  return options.group_id;
}

// The default group's backend, if it is ours: the parent of the groups that new_group makes.
struct World {
  std::mutex mutex;
  c10::weak_intrusive_ptr<Backend> backend{c10::intrusive_ptr<Backend>()};
};

World& world() {
  static auto* const instance = new World;
  return *instance;
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> Backend::create(const c10d::DistributedBackendOptions& options) {
  const bool is_default = options.global_ranks_in_group.empty();
  std::unique_lock lock(world().mutex);
  const auto parent = is_default ? nullptr : world().backend.lock();
  lock.unlock();

  GroupOptions group;
  group.name = is_default ? "default" : group_name(options);
  group.timeout =
      std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(options.timeout));
  if (parent) {
    group.parent = &parent->comm_;
    group.ranks_in_parent.assign(options.global_ranks_in_group.begin(),
                                 options.global_ranks_in_group.end());
  }
  auto backend =
      c10::make_intrusive<Backend>(*options.store, options.group_rank, options.group_size, group);
  backend->options_->global_ranks_in_group.assign(options.global_ranks_in_group.begin(),
                                                  options.global_ranks_in_group.end());
  if (is_default) {
    lock.lock();
    world().backend = c10::weak_intrusive_ptr<Backend>(backend);
  }
  return backend;
}

Backend::Backend(c10d::Store& store, int rank, int size, const GroupOptions& options)
    : c10d::Backend(rank, size),
      comm_(join(store, rank, size, options)),
      options_(c10::make_intrusive<Options>("shoal", options.timeout)) {
  init();
}

// Closing waits for our threads, which may need the GIL to run callbacks and release tensors.
Backend::~Backend() {
  without_gil([&] { const Communicator closing = std::move(comm_); });
}

void Backend::shutdown() {
  c10::intrusive_ptr<Backend> current;
  {
    const std::lock_guard lock(world().mutex);
    current = world().backend.lock();
    if (current.get() == this) world().backend.reset();
  }
  without_gil([&] { comm_.close(options_->timeout); });
}

void Backend::abort() {
  translating_errors([&] { comm_.abort("the program asked for it"); });
}

void Backend::waitForPendingWorks() {
  translating_errors([&] { comm_.run([](Communicator&) {}); });
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  comm_.set_timeout(timeout);
}

c10d::ErrorType Backend::getError() {
  const auto failure = comm_.failure();
  if (!failure) return c10d::ErrorType::SUCCESS;
  return failure->kind() == ErrorKind::timeout ? c10d::ErrorType::TIMEOUT
                                               : c10d::ErrorType::COMM_ERROR;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  const auto me = std::ranges::find(ranks, rank_);
  if (me == ranks.end()) return nullptr;
  GroupOptions group;
  group.name = options->group_name;
  group.timeout = options->timeout;
  group.parent = &comm_;
  group.ranks_in_parent = ranks;
  auto child = c10::make_intrusive<Backend>(*store, static_cast<int>(me - ranks.begin()),
                                            static_cast<int>(ranks.size()), group);
  const auto& outer = options_->global_ranks_in_group;
  for (const int rank : ranks) {
    child->options_->global_ranks_in_group.push_back(outer.empty() ? rank : outer.at(rank));
  }
  return child;
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
  if (!options.device().is_cpu()) return at::empty({size}, options);
  return shared_empty({size}, options.dtype().toScalarType());
}

void Backend::startCoalescing() {
  const std::lock_guard lock(batch_mutex_);
  batch_.emplace();
}

Backend::WorkPtr Backend::remember(WorkPtr work) {
  const std::lock_guard lock(batch_mutex_);
  if (batch_) batch_->push_back(work);
  return work;
}

Backend::WorkPtr Backend::endCoalescing() {
  const std::lock_guard lock(batch_mutex_);
  return c10::make_intrusive<WorkBatch>(
      std::exchange(batch_, std::nullopt).value_or(std::vector<WorkPtr>()));
}

}  // namespace shoal::torch_binding
