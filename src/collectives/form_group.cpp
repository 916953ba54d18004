#include "shoal/bootstrap.h"

#include "base/fail.h"
#include "collectives/group.h"
#include "rendezvous/group/collective_bootstrap.h"

namespace shoal {
namespace {

// Each exchange carries a value or an error, so that a rank that gives up can meet the others in
// whichever one they make next.
class BorrowedBootstrap final : public CollectiveBootstrap {
 public:
  BorrowedBootstrap(const AllGather& all_gather, int rank, int size)
      : all_gather_(all_gather), rank_(rank), size_(size) {}

  void abandon(const Error& error) {
    if (!is_usable_) return;
    try {
      all_gather_(pack({SHOAL_VERSION, std::to_string(size_), error.message(),
                        std::to_string(static_cast<int>(error.kind()))}));
    } catch (const Error&) {
      // The first error is the one to report.
    }
  }

 private:
  std::vector<std::string> exchange(const std::string& mine) override {
    is_usable_ = false;
    const std::string packed = pack({SHOAL_VERSION, std::to_string(size_), mine});
    std::vector<std::string> all = all_gather_(packed);
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      const auto field = unpack(all[rank], 3);
      if (field.at(0) != SHOAL_VERSION) {
        fail(ErrorKind::mismatch, "rank {} runs Shoal {} and this rank {}", rank, field[0],
             SHOAL_VERSION);
      }
      if (field.size() > 3) {
        fail(unpack_error_kind(field[3]), "rank {} could not join: {}", rank, field[2]);
      }
      if (field.at(1) != std::to_string(all.size())) {
        fail(ErrorKind::mismatch, "rank {} expects {} ranks, but its all-gather has {}", rank,
             field[1], all.size());
      }
      all[rank] = field.at(2);
    }
    is_usable_ = true;
    if (std::ssize(all) != size_ || all[rank_] != mine) {
      fail(ErrorKind::invalid_argument, "this process is not rank {} of its all-gather", rank_);
    }
    return all;
  }

  const AllGather& all_gather_;
  int rank_;
  int size_;
  bool is_usable_ = true;  // False once an exchange has thrown, as it then has on every rank.
};

}  // namespace

Communicator form_group(const AllGather& all_gather, int rank, int size, GroupOptions options) {
  BorrowedBootstrap bootstrap(all_gather, rank, size);
  try {
    Communicator formed = Group::form_through(bootstrap, rank, size, std::move(options));
    bootstrap.share("");
    return formed;
  } catch (const Error& error) {
    bootstrap.abandon(error);
    throw;
  }
}

}  // namespace shoal
