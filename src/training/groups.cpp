#include "training/groups.h"

#include "base/log.h"
#include "shoal/bootstrap.h"

namespace shoal::training {

Groups groups_from(Communicator& parent) {
  return {.data = exchange_over(parent.split_part(0, "optimizer")),
          .control = exchange_over(*parent.split(0, 0, "checkpoints"))};
}

Groups groups_around(std::unique_ptr<Exchange> data, GroupOptions options) {
  Groups groups{std::move(data)};
  Exchange& other = *groups.data;
  try {
    Communicator comm =
        form_group([&](const std::string& mine) { return gather_texts(other, mine); }, other.rank(),
                   other.size(), std::move(options));
    groups.control = exchange_over(*comm.split(0, 0, "checkpoints"));
    groups.agreement = exchange_over(std::move(comm));
  } catch (const Error& error) {
    // All ranks get this one, as when their nodes have no UCX.
    if (error.kind() != ErrorKind::system) throw;
    inform(std::format("the optimizer has only the group that it was given: {}", error.message()));
  }
  return groups;
}

}  // namespace shoal::training
