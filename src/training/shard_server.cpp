#include "training/shard_server.h"

#include <deque>

#include "base/fail.h"
#include "collectives/api.h"

namespace shoal::training {
namespace {

constexpr int request_tag = 1;
constexpr int reply_tag = 2;

}  // namespace

struct PieceRequest {
  Output bytes() { return {this, sizeof *this, DataType::uint8}; }

  std::uint64_t count;
  int parameter;
  Slot slot;
  DataType type;
};

// Its pending receive keeps it alive, until the group is closed or fails.
struct ShardServer::Service : std::enable_shared_from_this<Service> {
  [[nodiscard]] Communicator& comm() const { return *control->communicator(); }

  const Reader& reader(int parameter) {
    const std::lock_guard lock(mutex);
    return readers.at(parameter);
  }

  void listen() {
    const Work work = comm().irecv(request.bytes(), any_source, request_tag);
    work.then([self = shared_from_this(), work](const std::exception_ptr& error) {
      if (!error) self->answer(work.source());
    });
  }

  void answer(int peer) try {
    const PieceRequest asked = request;
    listen();
    std::vector<std::byte> memory(asked.count * size_of(asked.type));
    const Output piece(memory.data(), asked.count, asked.type);
    reader(asked.parameter)(asked.slot, piece);
    comm().send(piece, peer, reply_tag);
  } catch (const std::exception& error) {
    comm().abort(error.what());
  }

  void leave() try {
    if (has_left.test_and_set()) return;
    comm()
        .submit([](Communicator& all) { all.barrier(); }, {std::nullopt, "dropping the optimizer"})
        .then([self = shared_from_this()](const auto&) { self->comm().close({}); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the group is closed already
  }

  std::shared_ptr<Exchange> control;
  PieceRequest request{};
  std::atomic_flag has_left;
  std::mutex mutex;
  std::deque<Reader> readers;
};

ShardServer::ShardServer(int rank, std::shared_ptr<Exchange> control)
    : rank_(rank), service_(std::make_shared<Service>()) {
  service_->control = std::move(control);
  if (!service_->control) return;
  service_->listen();
  close_last(service_->comm(), [service = std::weak_ptr(service_)] {
    if (const auto alive = service.lock()) alive->leave();
  });
}

ShardServer::~ShardServer() {
  if (service_->control && fork_depth_ == fork_depth()) service_->leave();
}

void ShardServer::offer(Reader reader) {
  const std::lock_guard lock(service_->mutex);
  service_->readers.push_back(std::move(reader));
}

void ShardServer::fetch(int parameter, Slot slot, std::span<const Range> pieces, Output whole) {
  const auto part_of = [&](int rank) {
    return whole.slice(pieces[rank].first, pieces[rank].count());
  };
  if (part_of(rank_).count != 0) service_->reader(parameter)(slot, part_of(rank_));

  // An interrupt would fail the group, which a last checkpoint needs.
  const UninterruptibleSection section;
  const std::lock_guard lock(fetch_mutex_);
  for (int step = 1; step < std::ssize(pieces); ++step) {
    const int owner = (rank_ + step) % static_cast<int>(pieces.size());
    if (pieces[owner].count() == 0) continue;
    if (!service_->control) {
      fail(ErrorKind::system,
           "a sharded gradient or state cannot be read, because the optimizer's nodes could not "
           "connect over UCX. SHOAL_VERBOSE=1 shows why.");
    }
    PieceRequest request{pieces[owner].count(), parameter, slot, whole.type};
    service_->comm().send(request.bytes(), owner, request_tag);
    service_->comm().recv(part_of(owner), owner, reply_tag);
  }
}

}  // namespace shoal::training
