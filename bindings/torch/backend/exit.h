#pragma once

namespace shoal::torch_binding {

// Closes every group as the interpreter exits. Call it without the GIL.
void close_for_exit();

// Call it before raising. From close_for_exit() on, it does not return to a daemon thread.
void hold_daemon_at_exit();

}  // namespace shoal::torch_binding
