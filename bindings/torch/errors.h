#pragma once

#include <c10/util/Exception.h>

#include "shoal/error.h"

namespace shoal::torch_binding {

// Rethrows Shoal's errors as the ones that torch's users catch.
template <class Body>
auto translating_errors(const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::invalid_argument) C10_THROW_ERROR(ValueError, error.what());
    C10_THROW_ERROR(DistBackendError, error.what());
  }
}

}  // namespace shoal::torch_binding
