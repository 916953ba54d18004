
#include <format>
#include <set>

#include "host/doctor/links.h"
#include "host/doctor/schedule.h"
#include "ranks.h"

namespace shoal::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::SizeIs;

std::vector<int> dealt_to_nodes(int ranks, int nodes) {
  std::vector<int> node_of(ranks);
  for (int rank = 0; rank < ranks; ++rank) node_of[rank] = rank % nodes;
  return node_of;
}

TEST(LinkSchedule, KeepsANodeToOneLinkAtATimeAndGivesItSeveralPeers) {
  for (const int nodes : {2, 3, 4, 5, 7, 8, 9, 10, 16, 17, 1024}) {
    const auto node_of = dealt_to_nodes(2 * nodes + 1, nodes);
    const auto rounds = doctor::link_schedule(node_of);
    EXPECT_LE(std::ssize(rounds), doctor::most_rounds);
    std::vector<std::set<int>> peers(nodes);
    for (const doctor::Round& round : rounds) {
      std::set<int> busy;
      for (const auto& [first, second] : round) {
        EXPECT_TRUE(busy.insert(node_of.at(first)).second);
        EXPECT_TRUE(busy.insert(node_of.at(second)).second);
        peers[node_of[first]].insert(node_of[second]);
        peers[node_of[second]].insert(node_of[first]);
      }
    }
    const int least = std::min(nodes, doctor::most_rounds) - 1;
    EXPECT_THAT(peers, Each(SizeIs(::testing::Ge(least)))) << nodes << " nodes";
  }
}

TEST(LinkSchedule, LetsANodesRanksTakeTurns) {
  EXPECT_THAT(doctor::link_schedule(std::vector{0, 1, 0, 0}),
              ElementsAre(doctor::Round{{0, 1}}, doctor::Round{{2, 1}}, doctor::Round{{3, 1}}));
  EXPECT_THAT(doctor::link_schedule(std::vector{0, 0, 0}), IsEmpty());
}

// What the doctor says of a job whose links have 10 GB/s and 5 us, but for what `spoil` does to
// each direction.
std::vector<std::string> verdicts(
    int nodes, const std::function<void(int from, int to, double& speed, double& delay)>& spoil) {
  std::vector<doctor::Link> links;
  for (const doctor::Round& round : doctor::link_schedule(dealt_to_nodes(nodes, nodes))) {
    for (const auto& [a, b] : round) {
      doctor::Link link{
          {a, b}, {std::format("n{}", a), std::format("n{}", b)}, {"tcp", "tcp"}, {10, 10}, 5};
      spoil(a, b, link.gigabytes_per_second[0], link.microseconds);
      spoil(b, a, link.gigabytes_per_second[1], link.microseconds);
      links.push_back(link);
    }
  }
  std::vector<std::string> texts;
  for (const host::Problem& problem : doctor::problems_of(links)) texts.push_back(problem.what);
  EXPECT_EQ(doctor::slow_links(links).empty(), texts.empty());
  return texts;
}

TEST(LinkVerdicts, OrdinarySpreadIsNoProblem) {
  const auto vary = [](int from, int to, double& speed, double& delay) {
    speed -= (from + to) % 4;
    delay += (from * to) % 5;
  };
  for (const int nodes : {1, 2, 3, 64}) EXPECT_THAT(verdicts(nodes, vary), IsEmpty());
}

TEST(LinkVerdicts, ANodeAtHalfSpeedIsNamedOnceAndAlone) {
  for (const int nodes : {3, 4, 9, 1024}) {
    EXPECT_THAT(verdicts(nodes,
                         [](int from, int to, double& speed, double& delay) {
                           if (from == 1 || to == 1) speed = 5, delay = 100;
                         }),
                ElementsAre(::testing::AllOf(HasSubstr("n1 sends slowly"), HasSubstr("5 GB/s"))))
        << nodes << " nodes";
  }
}

TEST(LinkVerdicts, TellSendingFromReceivingAndFromLatency) {
  EXPECT_THAT(verdicts(3, [](int from, int, double& speed, double&) { speed = from < 2 ? 1 : 10; }),
              ElementsAre(HasSubstr("n0 sends slowly"), HasSubstr("n1 sends slowly")));
  EXPECT_THAT(verdicts(4, [](int, int to, double& speed, double&) { speed = to == 2 ? 1 : 10; }),
              ElementsAre(HasSubstr("n2 receives slowly")));
  EXPECT_THAT(verdicts(4,
                       [](int from, int, double&, double& delay) {
                         if (from == 3) delay = 900;
                       }),
              ElementsAre(HasSubstr("n3 answers slowly with each of 3 peers: at best 900 us")));
}

TEST(LinkVerdicts, OneBadLinkBlamesNeitherNode) {
  for (const int nodes : {2, 3, 8}) {
    EXPECT_THAT(verdicts(nodes,
                         [](int from, int to, double& speed, double&) {
                           if (from == 1 && to == 0) speed = 1;
                         }),
                ElementsAre(HasSubstr("from n1 to n0 is slow: 1 GB/s, where good links have 10")));
  }
}

}  // namespace
}  // namespace shoal::testing
