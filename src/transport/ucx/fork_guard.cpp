#include "transport/ucx/fork_guard.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>

#include <cstdio>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "base/descriptor.h"

namespace shoal::ucx {
namespace {

struct Guarded {
  std::mutex mutex;
  std::set<int> epolls;
};

Guarded& guarded();

// The sockets are replaced and not closed, so that their numbers are not reused.
void drop_sockets(std::vector<int> epolls) {
  if (epolls.empty()) return;
  const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  while (!epolls.empty()) {
    FILE* facts = std::fopen(("/proc/self/fdinfo/" + std::to_string(epolls.back())).c_str(), "re");
    epolls.pop_back();
    if (facts == nullptr) continue;
    for (char line[256]; std::fgets(line, sizeof line, facts) != nullptr;) {
      int number = 0;
      unsigned long inode = 0;
      struct stat status{};
      // The parent shares the epoll, and may since have added files under numbers that mean
      // something else here.
      // NOLINTNEXTLINE(cert-err34-c)
      if (std::sscanf(line, "tfd: %d events: %*x data: %*x pos:%*d ino:%lx", &number, &inode) !=
              2 ||
          fstat(number, &status) != 0 || status.st_ino != inode) {
        continue;
      }
      S_ISSOCK(status.st_mode) ? (void)dup3(nothing.get(), number, O_CLOEXEC)
                               : epolls.push_back(number);
    }
    std::fclose(facts);
  }
}

void in_child() {
  drop_sockets({guarded().epolls.begin(), guarded().epolls.end()});
  guarded().epolls.clear();
  guarded().mutex.unlock();
}

Guarded& guarded() {
  static Guarded* const instance = [] {
    pthread_atfork([] { guarded().mutex.lock(); }, [] { guarded().mutex.unlock(); }, in_child);
    return new Guarded;
  }();
  return *instance;
}

}  // namespace

ForkGuard::ForkGuard(int epoll) : epoll_(epoll) {
  const std::lock_guard lock(guarded().mutex);
  guarded().epolls.insert(epoll_);
}

ForkGuard::~ForkGuard() {
  const std::lock_guard lock(guarded().mutex);
  guarded().epolls.erase(epoll_);
}

}  // namespace shoal::ucx
