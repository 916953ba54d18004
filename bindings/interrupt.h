// Signals during a wait, for both Python modules.

#pragma once

#include <pybind11/pybind11.h>

#include <string_view>
#include <thread>

#include "base/api.h"
#include "collectives/api.h"
#include "shoal/error.h"

namespace shoal::binding {

inline unsigned long main_thread = 0;

// When the main thread last handled Ctrl-C in a wait, or gave up expecting it.
inline std::optional<Clock::time_point> interrupted_at;

// Call it when the module loads.
inline void note_main_thread() {
  const auto thread = pybind11::module_::import("threading").attr("main_thread")();
  main_thread = thread.attr("ident").cast<unsigned long>();
}

inline bool can_handle_signals() {
  return PyThread_get_thread_ident() == main_thread && Py_IsInitialized() != 0;
}

// Runs the pending handlers of all signals, and throws what they raise.
inline void run_signal_handlers() {
  if (!can_handle_signals()) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return;
  interrupted_at = Clock::now();
  throw pybind11::error_already_set();
}

// Returns whether Ctrl-C had been pressed.
inline bool handle_ctrl_c() {
  const pybind11::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0 && !HeldSignals::take(SIGINT)) return false;
  interrupted_at = Clock::now();
  PyErr_SetInterrupt();
  run_signal_handlers();
  return true;
}

// Short of a deadlock, only Ctrl-C ends a wait. Handlers of other signals run once the call is
// over, as they do with other backends, so that they may make collective calls themselves.
inline void check_interrupt() {
  if (can_handle_signals()) handle_ctrl_c();
}

// A deadlock may be with a peer that is in a handler already, and waits there for this rank's.
inline void handle_deadlock() {
  if (!can_handle_signals()) return;
  if (handle_ctrl_c()) return;
  for (int number = 1; number < NSIG; ++number) {
    if (HeldSignals::take(number)) PyErr_SetInterruptEx(number);
  }
  run_signal_handlers();
}

// Call it before raising `error`. A signal reaches the ranks at slightly different times, and the
// first to get it fails the group. The others should see their own signal, not that failure.
inline void await_own_signal(const Error& error) {
  using namespace std::chrono_literals;
  if (error.kind() != ErrorKind::aborted || !can_handle_signals()) return;
  if (!std::string_view(error.what()).ends_with("was interrupted")) return;
  const auto start = Clock::now();
  if (!UninterruptibleSection::allows_interrupt(start)) return;
  // A failed group repeats its error at every call, and the signal will not come twice.
  if (interrupted_at && start - *interrupted_at < 10s) return;
  const pybind11::gil_scoped_acquire gil;
  while (!handle_ctrl_c() && Clock::now() - start < 2s) {
    run_signal_handlers();
    const pybind11::gil_scoped_release released;
    std::this_thread::sleep_for(10ms);
  }
  interrupted_at = Clock::now();
}

}  // namespace shoal::binding
