#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace shoal::array_binding {

// Releases the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  // A daemon thread's wait ends as the interpreter exits. Python before 3.14 then unwinds the
  // thread, which would abort the process, so the thread sleeps until the process is gone.
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

}  // namespace shoal::array_binding
