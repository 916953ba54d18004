#pragma once

#include <c10/util/Exception.h>

#include "backend/exit.h"
#include "shoal/error.h"

namespace shoal::torch_binding {

// If `error` says that a peer was interrupted, gives this process's own signal up to 2 s to come,
// and throws what its handler raises.
void await_own_signal(const Error& error);

// Throws the error that torch's users catch.
[[noreturn]] inline void throw_as_torch_error(const Error& error) {
  hold_daemon_at_exit();
  if (error.kind() == ErrorKind::invalid_argument) C10_THROW_ERROR(ValueError, error.what());
  C10_THROW_ERROR(DistBackendError, error.what());
}

// The same for an error on its way to the program. It may run signal handlers.
[[noreturn]] inline void throw_for_torch(const Error& error) {
  await_own_signal(error);
  throw_as_torch_error(error);
}

template <class Body>
auto translating_errors(const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    throw_for_torch(error);
  }
}

}  // namespace shoal::torch_binding
