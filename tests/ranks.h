#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <thread>
#include <vector>

#include "shoal/shoal.h"

namespace shoal::testing {

using namespace std::chrono_literals;

using RankBody = std::function<void(Communicator&)>;

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string name = std::filesystem::temp_directory_path() / "shoal-test-XXXXXX";
    path_ = mkdtemp(name.data());
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
inline constexpr bool is_sanitized = true;
#else
inline constexpr bool is_sanitized = false;
#endif

// Sets an environment variable for as long as it lives.
class Setting {
 public:
  Setting(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) before_ = before;
    setenv(name, value, 1);
  }
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

inline GroupOptions timing_out_after(std::chrono::milliseconds timeout) {
  GroupOptions options;
  options.timeout = timeout;
  return options;
}

inline void on_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) {
    threads.emplace_back([&, index] {
      try {
        body(index);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << index << " threw: " << error.what();
      }
    });
  }
}

inline void run_as_threads(int size, const RankBody& body,
                           const GroupOptions& options = timing_out_after(60s)) {
  const ScratchFolder folder;
  on_threads(size, [&](int rank) {
    FileStore store(folder.path());
    Communicator comm(store, rank, size, options);
    body(comm);
  });
}

// Returns each rank's wait status: 0 if it ended well with no failed expectation.
inline std::vector<int> run_as_processes(int size, const RankBody& body,
                                         const GroupOptions& options = timing_out_after(60s)) {
  const ScratchFolder folder;
  std::vector<pid_t> children;
  std::fflush(nullptr);
  for (int rank = 0; rank < size; ++rank) {
    children.push_back(fork());
    if (children.back() != 0) continue;
    try {
      FileStore store(folder.path());
      Communicator comm(store, rank, size, options);
      body(comm);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
    }
    std::fflush(nullptr);
    _exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  std::vector<int> statuses(size);
  for (int rank = 0; rank < size; ++rank) waitpid(children[rank], &statuses[rank], 0);
  return statuses;
}

// Runs `call`, which must throw an Error of this kind, and returns its text.
inline std::string error_of(ErrorKind kind, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return "";
}

}  // namespace shoal::testing
