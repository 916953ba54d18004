#include "rendezvous/node/channel.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cstring>
#include <vector>

#include "base/fail.h"

namespace shoal::shm {
namespace {

constexpr int socket_flags = SOCK_CLOEXEC | SOCK_NONBLOCK;

Descriptor make_socket() {
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | socket_flags, 0));
  if (!made) fail_system("open a local socket");
  return made;
}

// Calls bind or connect with an abstract address: a zero byte, then the name.
bool attach(decltype(::connect)* call, const Descriptor& socket, const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + length) == 0;
}

// A message of one part, with room for one descriptor.
struct Envelope {
  Envelope(const std::byte* data, std::size_t bytes) : part{const_cast<std::byte*>(data), bytes} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

Channel::Status status_after_error(std::string_view action) {
  // ETOOMANYREFS: the user's processes have too many descriptors in flight, for now.
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS) return Channel::Status::not_yet;
  if (errno == EPIPE || errno == ECONNRESET) return Channel::Status::closed;
  fail_system(action);
}

}  // namespace

std::optional<Channel> Channel::connect(const std::string& name) {
  Descriptor socket = make_socket();
  if (attach(::connect, socket, name)) return Channel(std::move(socket));
  if (errno == ECONNREFUSED || errno == EAGAIN) return std::nullopt;
  fail_system("connect to a local socket");
}

bool Channel::peer_is_same_user() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

Channel::Status Channel::send(std::span<const std::byte> packet, int file) const {
  Envelope envelope(packet.data(), packet.size());
  if (file >= 0) {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof file);
    std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  } else {
    envelope.header.msg_controllen = 0;
  }
  if (sendmsg(socket_.get(), &envelope.header, MSG_NOSIGNAL) >= 0) return Status::done;
  return status_after_error("write to a local socket");
}

Channel::Status Channel::receive(std::span<std::byte> packet, Descriptor& file) const {
  // Linux looks for a packet first and for a hang-up second, so it reports the end too early to one
  // whose peer sends and closes in between. Asked again, it has the packet.
  if (recv(socket_.get(), nullptr, 0, MSG_PEEK) < 0) {
    return status_after_error("read from a local socket");
  }
  Envelope envelope(packet.data(), packet.size());
  const ssize_t bytes = recvmsg(socket_.get(), &envelope.header, MSG_CMSG_CLOEXEC | MSG_TRUNC);
  if (bytes < 0) return status_after_error("read from a local socket");
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0) {
    fail(ErrorKind::system, "cannot receive shared memory: too many open files (see ulimit -n)");
  }
  int number = -1;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header)) {
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  }
  file = Descriptor(number);
  return bytes == std::ssize(packet) ? Status::done : Status::closed;
}

Listener::Listener(const std::string& name) : socket_(make_socket()) {
  if (!attach(bind, socket_, name) || listen(socket_.get(), SOMAXCONN) != 0) {
    fail_system("listen on a local socket");
  }
}

std::optional<Channel> Listener::accept() const {
  Descriptor socket(accept4(socket_.get(), nullptr, nullptr, socket_flags));
  if (socket) return Channel(std::move(socket));
  if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) return std::nullopt;
  fail_system("accept a local connection");
}

}  // namespace shoal::shm
