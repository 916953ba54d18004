#include "rendezvous/store/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <memory>

#include "base/fail.h"
#include "host/system_files.h"

namespace shoal::launch {
namespace {

// How long a machine that has vanished is waited for.
constexpr int silence_milliseconds = 60'000;
constexpr int idle_seconds_before_probe = 5;

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// Accepted sockets inherit these options from their listener.
Descriptor make_socket(int family) {
  Descriptor made(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  set_option(made, SOL_SOCKET, SO_REUSEADDR, 1);
  set_option(made, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(made, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(made, IPPROTO_TCP, TCP_KEEPIDLE, idle_seconds_before_probe);
  set_option(made, IPPROTO_TCP, TCP_KEEPINTVL, idle_seconds_before_probe);
  set_option(made, IPPROTO_TCP, TCP_USER_TIMEOUT, silence_milliseconds);
  return made;
}

template <class Address>
bool bind_to(const Descriptor& socket, const Address& address) {
  return bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
}

// Zero, or the number of the error.
int connect_to(const Descriptor& socket, const addrinfo& address, const Deadline& deadline) {
  if (connect(socket.get(), address.ai_addr, address.ai_addrlen) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  if (!deadline.await(socket.get(), POLLOUT)) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

// After a transfer that moved nothing.
void await_more(ssize_t result, int socket, short events, const Deadline& deadline) {
  if (result == 0 || errno == ECONNRESET || errno == EPIPE) {
    fail(ErrorKind::peer_lost, "it hung up");
  }
  if (errno != EAGAIN && errno != EINTR) {
    fail(ErrorKind::peer_lost, "{}", std::generic_category().message(errno));
  }
  if (!deadline.await(socket, events)) fail(ErrorKind::timeout, "it does not answer");
}

}  // namespace

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == host.npos);
}

Descriptor listen_on(int port, bool loopback_only) {
  const auto network_port = htons(static_cast<std::uint16_t>(port));
  Descriptor listener = loopback_only ? Descriptor() : make_socket(AF_INET6);
  bool is_bound = false;
  if (listener) {
    set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    is_bound = bind_to(listener, sockaddr_in6{AF_INET6, network_port, 0, in6addr_any, 0});
  } else {
    listener = make_socket(AF_INET);
    const in_addr address{htonl(loopback_only ? INADDR_LOOPBACK : INADDR_ANY)};
    is_bound = bind_to(listener, sockaddr_in{AF_INET, network_port, address, {}});
  }
  if (is_bound && listen(listener.get(), SOMAXCONN) == 0) return listener;
  if (errno == EADDRINUSE && port != 0) return {};
  fail_system(std::format("listen on port {}", port));
}

int port_of(int socket) {
  sockaddr_in6 address{};  // IPv4 has its port in the same place.
  socklen_t size = sizeof address;
  getsockname(socket, reinterpret_cast<sockaddr*>(&address), &size);
  const bool is_ip = address.sin6_family == AF_INET || address.sin6_family == AF_INET6;
  return is_ip ? ntohs(address.sin6_port) : 0;
}

bool is_listening_on(int port) {
  return std::ranges::any_of(host::names_in("/proc/self/fd"), [&](const std::string& name) {
    int listens = 0;
    socklen_t size = sizeof listens;
    getsockopt(std::stoi(name), SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    return listens != 0 && port_of(std::stoi(name)) == port;
  });
}

Connection Connection::open(const std::string& host, int port, const Deadline& deadline) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first)) {
    fail(ErrorKind::system, "looking up the name failed: {}", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::string reasons;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> address{};
    getnameinfo(entry->ai_addr, entry->ai_addrlen, address.data(), address.size(), nullptr, 0,
                NI_NUMERICHOST);
    Connection connection(make_socket(entry->ai_family));
    connection.address_ = address.data();
    const int error = connect_to(connection.socket_, *entry, deadline.renewed());
    if (error == 0) return connection;
    reasons += std::format("{}connecting to {} failed: {}", reasons.empty() ? "" : "; ",
                           address.data(), std::generic_category().message(error));
  }
  throw Error(ErrorKind::system, reasons);
}

void Connection::send(std::string_view bytes, const Deadline& deadline) const {
  while (!bytes.empty()) {
    const ssize_t sent =
        ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    sent > 0 ? bytes.remove_prefix(sent) : await_more(sent, socket_.get(), POLLOUT, deadline);
  }
}

std::string Connection::receive(std::size_t count, const Deadline& deadline) const {
  std::string bytes(count, '\0');
  for (std::size_t have = 0; have < count;) {
    const ssize_t got = recv(socket_.get(), &bytes[have], count - have, MSG_DONTWAIT);
    got > 0 ? void(have += got) : await_more(got, socket_.get(), POLLIN, deadline);
  }
  return bytes;
}

}  // namespace shoal::launch
