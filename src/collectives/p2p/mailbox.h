#pragma once

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "collectives/progress/operation.h"
#include "collectives/stats/meter.h"
#include "shoal/array.h"
#include "transport/network.h"

namespace shoal {

// One send or receive.
struct Transfer : Operation {
  [[nodiscard]] std::string describe() const;
  // The error for when its peer, or every rank that could be its peer, has left.
  [[nodiscard]] Error abandoned(const RankMap& rank_map) const;

  bool is_send = false;
  int peer = 0;  // For a receive, any_source until it is matched.
  int tag = 0;
  Output data;            // A send does not write to it.
  std::uint64_t id = 0;   // The sender's number for the message.
  std::size_t moved = 0;  // In bytes.
  // The peer has made its side. It orders nothing: it only tells a wait from a transfer.
  std::atomic<bool> is_met = false;
};

// The protocol for messages between ranks, over pipes. It never blocks, and it needs a lock
// around it.
//
// A sender puts an offer in the pipe. The receiver answers with an acceptance once a receive
// matches, and the sender then streams the data. Short messages travel with the offer. Pipes are
// always emptied, so a message that nobody wants yet holds up no other.
class Mailbox {
 public:
  Mailbox(shm::Node& node, Network* network, ThreadPool& pool, Meter& meter);

  void post(const std::shared_ptr<Transfer>& transfer);

  // Does what can be done now, and returns whether there was anything.
  bool progress();

  // For a rank that will post no more receives: from now on, offers that match none are refused.
  void stop_receiving() { refuses_ = true; }

  // Ends the unfinished transfers for which `reason` gives an error.
  void cancel(const std::function<std::optional<Error>(const Transfer&)>& reason);

  // The peers of the unfinished transfers, which may include any_source.
  [[nodiscard]] std::set<int> awaited() const;

  [[nodiscard]] std::size_t unfinished() const { return unfinished_; }
  [[nodiscard]] std::size_t unfinished_sends() const { return unfinished_sends_; }

 private:
  using Queue = std::deque<std::shared_ptr<Transfer>>;

  struct Header {
    enum class Kind : std::uint8_t { offer, acceptance, refusal, data } kind;
    DataType type;
    int tag;
    std::uint64_t id;
    std::uint64_t count;
    std::uint64_t payload;  // How many bytes follow.
  };

  static_assert(sizeof(Header) <= Pipe::longest_header);

  // Sorts what waits for a match, so that finding it takes no search through the rest.
  struct Label {
    int tag;
    int peer;
    std::uint64_t arrival;

    auto operator<=>(const Label&) const = default;
  };

  struct EarlyOffer {
    Header header;
    std::vector<std::byte> payload;
  };

  // A transfer is in one of these queues, or in `unmatched_`, until it is done.
  struct Link {
    std::unique_ptr<Pipe> pipe;
    Queue to_offer{};
    std::map<std::uint64_t, std::shared_ptr<Transfer>> offered{};
    Queue to_stream{};
    Queue to_accept{};
    Queue arriving{};
  };

  Link& link_to(int peer);
  static bool makes_sense(const Header& header, const Link& link);
  bool read_from(int peer, Link& link);
  void read_offer(int peer, Pipe& pipe, const Header& header);
  bool write_to(int peer, Link& link);
  bool refuse_offers(int peer, Pipe& pipe);
  bool match(const std::shared_ptr<Transfer>& receive, int source, const Header& offer);
  void finish(Transfer& transfer, std::exception_ptr error = nullptr);

  shm::Node& node_;
  const RankMap& rank_map_;
  Network* network_;
  ThreadPool& pool_;
  Meter& meter_;
  std::map<int, Link> links_;  // To other nodes, from first use.
  std::map<Label, std::shared_ptr<Transfer>> unmatched_;
  std::map<Label, EarlyOffer> early_offers_;
  std::uint64_t arrivals_ = 0;
  std::uint64_t next_id_ = 0;
  std::size_t unfinished_ = 0;
  std::size_t unfinished_sends_ = 0;
  bool refuses_ = false;
};

}  // namespace shoal
