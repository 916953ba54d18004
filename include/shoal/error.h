#pragma once

#include <stdexcept>
#include <string>

namespace shoal {

enum class ErrorKind {
  invalid_argument,  ///< This rank's arguments make no sense.
  mismatch,          ///< Ranks made different calls.
  peer_lost,         ///< A rank died, or left a group that still needed it.
  timeout,           ///< A rank is alive but did not arrive in time.
  aborted,           ///< A rank was interrupted, or gave up on purpose.
  system,            ///< The operating system refused something.
};

/// The one exception type that Shoal throws.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, int dead_rank = -1)
      : std::runtime_error("shoal: " + message), kind_(kind), dead_rank_(dead_rank) {}

  [[nodiscard]] ErrorKind kind() const { return kind_; }

  /// The rank of the group whose death this reports, or -1.
  [[nodiscard]] int dead_rank() const { return dead_rank_; }

  /// what(), without the leading "shoal: ".
  [[nodiscard]] const char* message() const { return what() + sizeof("shoal: ") - 1; }

 private:
  ErrorKind kind_;
  int dead_rank_;
};

}  // namespace shoal
