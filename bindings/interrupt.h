// Ctrl-C during a wait, for both Python modules.

#pragma once

#include <pybind11/pybind11.h>

namespace shoal::binding {

inline unsigned long main_thread = 0;

// Call it when the module loads.
inline void note_main_thread() {
  const auto thread = pybind11::module_::import("threading").attr("main_thread")();
  main_thread = thread.attr("ident").cast<unsigned long>();
}

// Only Ctrl-C ends a wait. Handlers of other signals run once the call is over, as they do with
// other backends, so that they may make collective calls themselves.
inline void check_interrupt() {
  if (PyThread_get_thread_ident() != main_thread || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return;
  PyErr_SetInterrupt();
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

}  // namespace shoal::binding
