#include "rendezvous/store/store_client.h"

#include <atomic>
#include <cstring>
#include <format>
#include <sstream>

#include "base/fail.h"
#include "base/log.h"
#include "host/interfaces.h"
#include "rendezvous/store/protocol.h"
#include "rendezvous/store/socket.h"

namespace shoal::launch {
namespace {

using namespace std::chrono_literals;
using wire::Answer;
using wire::Query;

Answer receive_answer(const Connection& connection, const Deadline& deadline) {
  return static_cast<Answer>(connection.receive(1, deadline)[0]);
}

std::string receive_text(const Connection& connection, const Deadline& deadline) {
  std::uint64_t size = 0;
  std::memcpy(&size, connection.receive(sizeof size, deadline).data(), sizeof size);
  if (size > wire::longest_text) fail(ErrorKind::system, "its answer makes no sense");
  return connection.receive(size, deadline);
}

class StoreClient final : public Store {
 public:
  StoreClient(Connection connection, std::string prefix, Deadline deadline)
      : connection_(std::move(connection)),
        prefix_(std::move(prefix)),
        deadline_(std::move(deadline)) {}

  void set(const std::string& key, const std::string& value) override try {
    connection_.send(wire::bytes_of(Query::set) + wire::text(prefix_ + key) + wire::text(value),
                     deadline_.renewed());
  } catch (const Error& error) {
    lost(error);
  }

  std::optional<std::string> find(const std::string& key) override try {
    const Deadline deadline = deadline_.renewed();
    connection_.send(wire::check(prefix_ + key), deadline);
    if (receive_answer(connection_, deadline) != Answer::present) return std::nullopt;
    connection_.send(wire::bytes_of(Query::get) + wire::text(prefix_ + key), deadline);
    return receive_text(connection_, deadline);
  } catch (const Error& error) {
    lost(error);
  }

  std::optional<std::string> host() override { return connection_.address(); }

 private:
  [[noreturn]] void lost(const Error& error) const {
    fail(error.kind(), "lost the job's store on {}, where rank 0 is: {}", connection_.address(),
         error.message());
  }

  Connection connection_;
  std::string prefix_;
  Deadline deadline_;
};

// torch's store outlives a meeting, and has other users.
std::string prefix_in_torchs_store() {
  static std::atomic<int> meetings = 0;
  return std::format("/shoal/{}/", meetings++);
}

// A refusal is ErrorKind::aborted. Any other Error is worth another try.
std::unique_ptr<Store> knock(const Launch& launch, const std::string& job, Connection connection,
                             const Deadline& for_answer, const Deadline& for_others) {
  connection.send(
      wire::bytes_of(Query::validate) + wire::bytes_of(wire::magic) +
          wire::check(std::format("{}{} {}", wire::greeting_of(job), launch.size, launch.rank)),
      for_answer);
  Answer answer = receive_answer(connection, for_answer);
  const bool may_be_torchs =
      launch.route == Launch::Route::agent || launch.route == Launch::Route::address;
  if (answer == Answer::absent && may_be_torchs) {
    return std::make_unique<StoreClient>(std::move(connection), prefix_in_torchs_store(),
                                         for_others);
  }
  if (answer != Answer::wait) fail(ErrorKind::system, "another program has the port");
  // Rank 0 knows who is missing, so its timeout should come first.
  const Deadline longer = for_others.renewed(for_others.left() + 1s);
  try {
    answer = receive_answer(connection, longer);
  } catch (const Error& error) {
    fail(error.kind(), "waiting there for the other ranks failed: {}", error.message());
  }
  if (answer == Answer::refused) throw Error(ErrorKind::aborted, receive_text(connection, longer));
  if (answer != Answer::admitted) fail(ErrorKind::system, "its answer makes no sense");
  return std::make_unique<StoreClient>(std::move(connection), "", for_others);
}

}  // namespace

StoreAddresses parse_announcement(const std::string& text) {
  std::string spaced = text;
  std::ranges::replace(spaced, ',', ' ');
  std::istringstream words(spaced);
  StoreAddresses where{{}, {0}, ""};
  words >> where.job >> where.ports[0];
  for (std::string address; words >> address;) where.hosts.push_back(address);
  if (where.hosts.empty() || where.ports[0] < 1 || where.ports[0] > 65535) {
    fail(ErrorKind::system, "it gave \"{}\", which is not an address", text);
  }
  return where;
}

std::unique_ptr<Store> join_store(const Launch& launch, const StoreAddresses& where,
                                  const Deadline& deadline) {
  const std::string who =
      std::format("rank {} ({}, on {})", launch.rank, launch.launcher, host::host_name());
  auto notice_at = deadline_after(notice_after);
  // An address that drops packets must not hold up the others, nor a slow network fail them all.
  for (Milliseconds nap = 1ms, each = 1s;; nap = std::min<Milliseconds>(nap * 3 / 2 + 1ms, 250ms)) {
    std::string reasons;
    for (const std::string& host : where.hosts) {
      for (const int port : where.ports) {
        const Deadline brief = deadline.renewed(std::min(each, deadline.left() + 1s));
        try {
          return knock(launch, where.job, Connection::open(host, port, brief), brief.renewed(),
                       deadline);
        } catch (const Error& error) {
          if (error.kind() == ErrorKind::aborted) throw;
          reasons += std::format("\n  {}, port {}: {}", host, port, error.message());
        }
        if (brief.is_over()) each = std::min<Milliseconds>(each + 500ms, 10s);
      }
    }
    if (deadline.is_over()) {
      fail(ErrorKind::timeout,
           "{} could not reach rank 0 within {:g} s:{}\nCheck that rank 0 is running and that no "
           "firewall is in the way. MASTER_ADDR and MASTER_PORT name another address for it.",
           who, deadline.seconds(), reasons);
    }
    if (Clock::now() > notice_at) {
      warn(std::format("{} is still trying to reach rank 0:{}", who, reasons));
      notice_at = Clock::time_point::max();
    }
    deadline.renewed(std::min(nap, deadline.left())).await({});
  }
}

}  // namespace shoal::launch
