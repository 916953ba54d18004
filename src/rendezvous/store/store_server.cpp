#include "rendezvous/store/store_server.h"

#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <format>
#include <list>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>

#include "base/fail.h"
#include "base/join.h"
#include "base/log.h"
#include "host/interfaces.h"
#include "rendezvous/store/protocol.h"
#include "rendezvous/store/socket.h"

namespace shoal::launch {
namespace {

using wire::Answer;
using wire::Query;

// How long a store that its owner has dropped still serves the others.
constexpr Milliseconds linger{3000};
constexpr std::size_t longest_greeting = 4096;

struct Request {
  Query query;
  std::string key;
  std::string value;
};

// Takes the first request out of `bytes`, if all of it is there.
std::optional<Request> take_request(std::string& bytes) {
  std::string_view rest = bytes;
  bool is_whole = true;
  const auto take = [&](std::uint64_t count) {
    is_whole = is_whole && count <= rest.size();
    const auto taken = rest.substr(0, is_whole ? count : 0);
    rest.remove_prefix(taken.size());
    return taken;
  };
  const auto take_text = [&] {
    std::uint64_t size = 0;
    const auto digits = take(sizeof size);
    std::memcpy(&size, digits.data(), digits.size());
    return take(size);
  };
  if (take(1).empty()) return std::nullopt;
  const auto query = static_cast<Query>(bytes[0]);
  if (query == Query::check) take(sizeof(std::uint64_t));
  const auto key = query == Query::validate ? take(sizeof wire::magic) : take_text();
  const auto value = query == Query::set ? take_text() : "";
  if (!is_whole) return std::nullopt;
  Request request{query, std::string(key), std::string(value)};
  bytes.erase(0, bytes.size() - rest.size());
  return request;
}

struct Caller {
  explicit Caller(int accepted) : socket(accepted) {}

  // Reads all that has come, so that a caller who has since hung up is known for it.
  void read(std::size_t most) {
    std::array<char, 16384> block;
    ssize_t got = 0;
    while (inbox.size() <= most && (got = recv(socket.get(), block.data(), block.size(), 0)) > 0) {
      inbox.append(block.data(), got);
    }
    if (got >= 0 || (errno != EAGAIN && errno != EINTR)) is_gone = true;
  }

  void write(const std::string& bytes = "") {
    outbox += bytes;
    if (outbox.empty()) return;
    const ssize_t sent = send(socket.get(), outbox.data(), outbox.size(), MSG_NOSIGNAL);
    if (sent > 0) outbox.erase(0, sent);
  }

  void refuse(const std::string& reason) {
    write(wire::bytes_of(Answer::refused).append(wire::text(reason)));
    is_gone = true;
  }

  Descriptor socket;
  std::string inbox;
  std::string outbox;
  int rank = -1;  // Until it has greeted.
  bool is_gone = false;
};

using Callers = std::list<Caller>;

// An entry for each caller, in order, and a last one for `other`.
std::vector<pollfd> watch_list(const Callers& callers, int other) {
  std::vector<pollfd> watched;
  for (const Caller& caller : callers) {
    const auto events = static_cast<short>(caller.outbox.empty() ? POLLIN : POLLIN | POLLOUT);
    watched.push_back({caller.socket.get(), events, 0});
  }
  watched.push_back({other, POLLIN, 0});
  return watched;
}

class Lobby {
 public:
  Lobby(Descriptor listener, const std::string& job, int size)
      : listener_(std::move(listener)), greeting_(wire::greeting_of(job)), members_(size) {}

  Callers gather(const Deadline& deadline) {
    try {
      if (!await_all(deadline.renewed(std::min(notice_after, deadline.left()))) &&
          !deadline.is_over()) {
        warn(std::format("rank 0 is still waiting for {}", absentees()));
      }
      if (!await_all(deadline)) {
        fail(ErrorKind::timeout, "rank 0 waited {:g} s in vain for {}", deadline.seconds(),
             absentees());
      }
    } catch (const Error& error) {
      for (Caller& caller : callers_) {
        if (caller.rank >= 0) caller.refuse(error.message());
      }
      throw;
    }
    listener_ = {};
    callers_.remove_if([](const Caller& caller) { return caller.rank < 0; });
    for (Caller& caller : callers_) caller.write(wire::bytes_of(Answer::admitted));
    return std::move(callers_);
  }

 private:
  bool await_all(const Deadline& deadline) {
    while (std::ranges::count(members_, nullptr) > 1) {
      auto watched = watch_list(callers_, listener_.get());
      if (deadline.is_over() || !deadline.await(watched)) return false;
      auto event = watched.begin();
      for (Caller& caller : callers_) {
        if ((event++)->revents != 0) hear(caller);
      }
      callers_.remove_if([&](const Caller& caller) {
        if (caller.is_gone && caller.rank >= 0 && members_[caller.rank] == &caller) {
          members_[caller.rank] = nullptr;
        }
        return caller.is_gone;
      });
      accept_callers();
    }
    return true;
  }

  void accept_callers() {
    for (int accepted = 0; (accepted = accept4(listener_.get(), nullptr, nullptr,
                                               SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
      callers_.emplace_back(accepted);
    }
    if (errno != EMFILE) return;
    rlimit files{};
    getrlimit(RLIMIT_NOFILE, &files);
    if (files.rlim_cur == files.rlim_max) fail_system("take a connection from every rank");
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }

  void hear(Caller& caller) {
    caller.read(longest_greeting);
    while (!caller.is_gone) {
      const auto request = take_request(caller.inbox);
      if (!request) return;
      if (request->query == Query::validate) continue;
      caller.is_gone = caller.rank >= 0 || !request->key.starts_with(greeting_);
      if (!caller.is_gone) admit(caller, request->key.substr(greeting_.size()));
    }
  }

  void admit(Caller& caller, const std::string& claim) {
    int size = 0;
    int rank = 0;
    std::istringstream(claim) >> size >> rank;
    caller.write(wire::bytes_of(Answer::wait));
    if (size != std::ssize(members_) || rank < 1 || rank >= size) {
      return caller.refuse(std::format("rank {} expects a job of {} ranks, and rank 0 one of {}",
                                       rank, size, members_.size()));
    }
    // The earlier one may have died with its machine, and then said nothing.
    if (members_[rank] != nullptr) {
      members_[rank]->refuse(std::format("two processes claim to be rank {}", rank));
    }
    caller.rank = rank;
    members_[rank] = &caller;
  }

  [[nodiscard]] std::string absentees() const {
    constexpr std::size_t most_named = 16;
    std::vector<std::size_t> ranks;
    for (std::size_t rank = 1; rank < members_.size(); ++rank) {
      if (members_[rank] == nullptr) ranks.push_back(rank);
    }
    const std::size_t named = std::min(most_named, ranks.size());
    return std::format(
        "rank{} {}{} to connect to {}, port {}", ranks.size() > 1 ? "s" : "",
        join(std::span(ranks).first(named), ", "),
        named < ranks.size() ? std::format(" and {} more", ranks.size() - named) : "",
        host::host_name(), port_of(listener_.get()));
  }

  Descriptor listener_;
  std::string greeting_;
  std::vector<Caller*> members_;  // By rank. Rank 0's stays null.
  Callers callers_;
};

class StoreServer final : public Store {
 public:
  explicit StoreServer(Callers callers) : callers_(std::move(callers)) {
    if (!dropped_) fail_system("make an eventfd");
    if (!callers_.empty()) thread_ = std::jthread([this] { serve(); });
  }

  ~StoreServer() override {
    note_departure(0);
    eventfd_write(dropped_.get(), 1);
  }

  void set(const std::string& key, const std::string& value) override {
    const std::lock_guard lock(mutex_);
    table_[key] = value;
  }

  std::optional<std::string> find(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    const auto found = table_.find(key);
    return found == table_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  void note_departure(int rank) {
    const std::lock_guard lock(mutex_);
    table_.try_emplace(left_key, std::to_string(rank));
  }

  void serve() {
    std::optional<Deadline> closing;
    while (!callers_.empty() && !(closing && closing->is_over())) {
      auto watched = watch_list(callers_, closing ? -1 : dropped_.get());
      poll(watched.data(), watched.size(),
           closing ? static_cast<int>(closing->left().count()) : -1);
      auto event = watched.begin();
      for (Caller& caller : callers_) {
        if ((event++)->revents != 0) answer(caller);
      }
      callers_.remove_if([](const Caller& caller) { return caller.is_gone; });
      if (event->revents != 0) closing.emplace(linger, nullptr);
    }
  }

  void answer(Caller& caller) {
    caller.read(wire::longest_text);
    while (const auto request = take_request(caller.inbox)) {
      if (request->query == Query::set) {
        set(request->key, request->value);
      } else if (request->query == Query::get) {
        caller.write(wire::text(find(request->key).value_or("")));
      } else {
        caller.write(wire::bytes_of(find(request->key) ? Answer::present : Answer::absent));
      }
    }
    caller.write();
    if (caller.is_gone) note_departure(caller.rank);
  }

  std::mutex mutex_;
  std::map<std::string, std::string> table_;
  Callers callers_;
  Descriptor dropped_{eventfd(0, EFD_CLOEXEC)};
  std::jthread thread_;  // Last, so that it is joined first.
};

}  // namespace

std::unique_ptr<Store> keep_store(Descriptor listener, const std::string& job, int size,
                                  const Deadline& deadline) {
  return std::make_unique<StoreServer>(Lobby(std::move(listener), job, size).gather(deadline));
}

}  // namespace shoal::launch
