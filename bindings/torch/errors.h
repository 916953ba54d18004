#pragma once

#include <c10/util/Exception.h>

#include "backend/exit.h"
#include "shoal/error.h"

namespace shoal::torch_binding {

// Throws the error that torch's users catch.
[[noreturn]] inline void throw_for_torch(const Error& error) {
  hold_daemon_at_exit();
  if (error.kind() == ErrorKind::invalid_argument) C10_THROW_ERROR(ValueError, error.what());
  C10_THROW_ERROR(DistBackendError, error.what());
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
