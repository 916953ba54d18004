#include "collectives/node/share_file.h"

#include <array>

#include "base/fail.h"
#include "base/numbers.h"
#include "rendezvous/node/channel.h"

namespace shoal {

// Ranks are served one at a time, since the kernel limits queued connections and descriptors. Each
// step comes after a barrier and so never waits, which leaves all waiting to the group.
Descriptor share_file(Communicator& comm, Descriptor file) {
  using shm::Channel;
  comm.run([&](Communicator& group) {
    std::array name_and_secret{random_id(), random_id()};
    const auto name = [&] { return std::format("shoal-{:016x}", name_and_secret[0]); };
    const auto secret = std::as_bytes(std::span(name_and_secret).last(1));
    std::optional<shm::Listener> listener;
    if (group.rank() == 0) listener.emplace(name());
    group.broadcast(name_and_secret, 0);

    for (int guest = 1; guest < group.size(); ++guest) {
      const auto channel = group.rank() == guest ? Channel::connect(name()) : std::nullopt;
      if (channel) (void)channel->send(secret, -1);
      group.barrier();
      while (const auto caller = listener ? listener->accept() : std::nullopt) {
        std::array<std::byte, sizeof(std::uint64_t)> shown{};
        Descriptor none;
        if (caller->peer_is_same_user() && caller->receive(shown, none) == Channel::Status::done &&
            std::ranges::equal(shown, secret)) {
          (void)caller->send(secret, file.get());
        }
      }
      group.barrier();
      std::array<std::byte, sizeof(std::uint64_t)> echo{};
      if (group.rank() == guest &&
          (!channel || channel->receive(echo, file) != Channel::Status::done)) {
        fail(ErrorKind::system, "rank {} could not get shared memory from rank 0", guest);
      }
    }
  });
  return file;
}

}  // namespace shoal
