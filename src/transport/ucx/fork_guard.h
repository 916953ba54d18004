#pragma once

namespace shoal::ucx {

// Peers learn of a rank's death when its connections close, which they would not while a forked
// child held them too. For as long as this lives, children drop the sockets that an epoll
// descriptor watches, directly or through others.
class ForkGuard {
 public:
  explicit ForkGuard(int epoll);
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

 private:
  int epoll_;
};

}  // namespace shoal::ucx
