#pragma once

#include <string>
#include <string_view>

#include "base/descriptor.h"
#include "rendezvous/store/deadline.h"

namespace shoal::launch {

inline constexpr const char* loopback = "127.0.0.1";

// By its spelling. A machine's own name may resolve to loopback there, and not elsewhere.
bool is_loopback(std::string_view host);

// A TCP listener that does not block. Port 0 picks a free one. Empty if the port is taken.
Descriptor listen_on(int port, bool loopback_only);

int port_of(int socket);

// Whether this process is the one that has taken the port.
bool is_listening_on(int port);

// A stream whose failures are Errors that give the bare reason, for the caller to explain.
class Connection {
 public:
  explicit Connection(Descriptor socket) : socket_(std::move(socket)) {}

  // The reason starts with the stage that failed: looking up the name, or connecting.
  static Connection open(const std::string& host, int port, const Deadline& deadline);

  void send(std::string_view bytes, const Deadline& deadline) const;
  [[nodiscard]] std::string receive(std::size_t count, const Deadline& deadline) const;

  // The other end's, if open() made this.
  [[nodiscard]] const std::string& address() const { return address_; }

 private:
  Descriptor socket_;
  std::string address_;
};

}  // namespace shoal::launch
