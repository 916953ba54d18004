// Daemon threads that are waiting in a call when the interpreter exits.
//
// Closing the groups ends their waits. Python before 3.14 unwinds a thread that then asks for the
// GIL, and in torch's bindings that aborts the process. So such a thread never returns.

#include "backend/exit.h"

#include <unistd.h>

#include <atomic>
#include <thread>

#include "../../interrupt.h"
#include "base/api.h"
#include "collectives/api.h"
#include "shoal/communicator.h"

namespace shoal::torch_binding {
namespace {

std::atomic<bool> is_exiting = false;
std::atomic<Clock::time_point> last_thread_raised_at;

}  // namespace

void close_for_exit() {
  is_exiting = true;
  Communicator::close_all();
  // A thread whose group was destroyed just now is already on its way to the GIL.
  std::this_thread::sleep_until(last_thread_raised_at.load() + Milliseconds(200));
}

void hold_daemon_at_exit() {
  if (PyThread_get_thread_ident() == binding::main_thread || ThreadPool::owns_this_thread()) return;
  if (PyGILState_GetThisThreadState() == nullptr || PyGILState_Check() != 0) return;
  last_thread_raised_at = Clock::now();
  while (is_exiting) pause();
}

}  // namespace shoal::torch_binding
