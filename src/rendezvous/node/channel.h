#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "base/descriptor.h"

namespace shoal::shm {

// One end of a local socket that carries whole packets, each with an optional file descriptor.
// Sockets have abstract names, which leave no file behind. No call blocks.
class Channel {
 public:
  enum class Status { done, not_yet, closed };

  // Empty if nobody listens on `name`, or its queue is full.
  static std::optional<Channel> connect(const std::string& name);

  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  [[nodiscard]] bool peer_is_same_user() const;

  // `file` is -1 for none.
  [[nodiscard]] Status send(std::span<const std::byte> packet, int file) const;

  // A packet of another size counts as closing the channel.
  [[nodiscard]] Status receive(std::span<std::byte> packet, Descriptor& file) const;

 private:
  Descriptor socket_;
};

class Listener {
 public:
  explicit Listener(const std::string& name);

  [[nodiscard]] int descriptor() const { return socket_.get(); }
  [[nodiscard]] std::optional<Channel> accept() const;

 private:
  Descriptor socket_;
};

}  // namespace shoal::shm
