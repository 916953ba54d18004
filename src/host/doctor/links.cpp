#include "host/doctor/links.h"

#include <algorithm>
#include <format>
#include <functional>
#include <map>
#include <set>

namespace shoal::doctor {
namespace {

// One direction of a link, by one measure.
struct Figure {
  const Link* link;
  int sender;   // Which of its ends.
  double cost;  // Seconds a gigabyte, or microseconds.
  bool is_explained = false;

  [[nodiscard]] const std::string& from() const { return link->nodes[sender]; }
  [[nodiscard]] const std::string& to() const { return link->nodes[1 - sender]; }
};

struct Measure {
  double (*cost_of)(const Link&, int sender);
  std::string (*text_of)(double cost);
  double tolerance;  // How many times the good cost is still not slow.
  bool has_direction;
};

// A port that has come up at half its width or speed must count as slow. Latency varies more, with
// the number of switches on the way.
constexpr Measure bandwidth{
    [](const Link& link, int sender) { return 1 / link.gigabytes_per_second[sender]; },
    [](double cost) { return std::format("{:.3g} GB/s", 1 / cost); }, 1.6, true};
constexpr Measure latency{[](const Link& link, int) { return link.microseconds; },
                          [](double cost) { return std::format("{:.0f} us", cost); }, 4, false};

constexpr const char* fix =
    "Look there for a port at a low rate or with errors (`ibstat`, `ethtool`), a bad cable, a rate "
    "limit (`tc qdisc`), a transport unlike the other links', or another job's load.";

class Comparison {
 public:
  Comparison(std::span<const Link> links, const Measure& measure) : measure_(measure) {
    for (const Link& link : links) {
      for (int sender : {0, 1}) figures_.push_back({&link, sender, measure.cost_of(link, sender)});
    }
    std::ranges::stable_sort(figures_, {}, &Figure::cost);
    // The median would not do: one slow node of three spoils two thirds of the links.
    if (!figures_.empty()) good_ = figures_[(figures_.size() - 1) / 4].cost;
  }

  // Above 1 if it is slow.
  [[nodiscard]] double slowness(const Link& link) const {
    return std::max(measure_.cost_of(link, 0), measure_.cost_of(link, 1)) / limit();
  }

  void blame(std::set<const Link*>& blamed, std::vector<host::Problem>& problems) {
    // A link with little bandwidth tends to be late too, which is no second problem.
    for (Figure& figure : figures_) figure.is_explained = blamed.contains(figure.link);
    blame_nodes(&Figure::from, &Figure::to, measure_.has_direction ? "sends" : "answers", problems);
    if (measure_.has_direction) blame_nodes(&Figure::to, &Figure::from, "receives", problems);
    for (const Figure& figure : figures_) {
      if (figure.is_explained && is_slow(figure)) blamed.insert(figure.link);
    }
    for (auto figure = figures_.rbegin(); figure != figures_.rend(); ++figure) {
      if (is_slow(*figure) && blamed.insert(figure->link).second) {
        problems.push_back(slow_link(*figure));
      }
    }
  }

 private:
  using End = const std::string& (Figure::*)() const;

  [[nodiscard]] double limit() const { return good_ * measure_.tolerance; }
  [[nodiscard]] bool is_slow(const Figure& figure) const { return figure.cost > limit(); }

  [[nodiscard]] std::string against_good(const Figure& figure) const {
    return std::format("{}, where good links have {}", measure_.text_of(figure.cost),
                       measure_.text_of(good_));
  }

  [[nodiscard]] host::Problem slow_link(const Figure& figure) const {
    const Link& link = *figure.link;
    return {std::format("The link from {} to {} is slow: {} (rank {} to rank {}, over {}).",
                        figure.from(), figure.to(), against_good(figure), link.ranks[figure.sender],
                        link.ranks[1 - figure.sender], link.transports[figure.sender]),
            fix};
  }

  void blame_nodes(End own, End other, const char* verb, std::vector<host::Problem>& problems) {
    std::map<std::string, std::vector<Figure*>> by_node;
    for (Figure& figure : figures_) by_node[(figure.*own)()].push_back(&figure);
    for (const auto& [node, figures] : by_node) {
      std::set<std::string> peers;
      for (const Figure* figure : figures) peers.insert((figure->*other)());
      const Figure& best = *figures.front();
      if (peers.size() < 2 || !is_slow(best) ||
          std::ranges::all_of(figures, &Figure::is_explained)) {
        continue;
      }
      for (Figure* figure : figures) figure->is_explained = true;
      if (!named_.insert(node).second) continue;
      problems.push_back({std::format("{} {} slowly with each of {} peers: at best {}.", node, verb,
                                      peers.size(), against_good(best)),
                          fix});
    }
  }

  const Measure& measure_;
  std::vector<Figure> figures_;  // The best first.
  double good_ = 0;
  std::set<std::string> named_;
};

}  // namespace

std::vector<std::size_t> slow_links(std::span<const Link> links) {
  const Comparison by_bandwidth(links, bandwidth);
  const Comparison by_latency(links, latency);
  const auto slowness = [&](std::size_t index) {
    return std::max(by_bandwidth.slowness(links[index]), by_latency.slowness(links[index]));
  };
  std::vector<std::size_t> slow;
  for (std::size_t index = 0; index < links.size(); ++index) {
    if (slowness(index) > 1) slow.push_back(index);
  }
  std::ranges::stable_sort(slow, std::greater(), slowness);
  return slow;
}

std::vector<host::Problem> problems_of(std::span<const Link> links) {
  std::vector<host::Problem> problems;
  std::set<const Link*> blamed;
  Comparison(links, bandwidth).blame(blamed, problems);
  Comparison(links, latency).blame(blamed, problems);
  return problems;
}

}  // namespace shoal::doctor
