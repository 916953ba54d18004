#!/bin/bash
# What the test `rdma` runs in the guest.
#
#   suite.sh FOLDER_OF_TEST_PROGRAMS [GOOGLETEST_FILTER]
set -euo pipefail

# Emulation is slow, so the sweeps of random calls run on a few rank counts, and the tests of sizes
# and layouts not at all. rdma_test has the killed ranks. Ranks/*/n has n + 1 ranks.
filter=${2:-'*-Sizes.*:LongCalls.*:*Cluster*:Processes.*:Ranks/*/0:Ranks/*/3:Ranks/*/5:Ranks/*/6:Ranks/*/7:Ranks/*/8'}

# UCX 1.13 drops Soft-RoCE's datagrams when it checks their destination.
export UCX_UD_VERBS_ETH_DGID_CHECK=n SHOAL_SPLIT=2

"$1/rdma_test"

# These wait for ranks that have left, so they need the TCP connections that watch for that.
departures='Faults.ARankThatLeft*:Messages.ARankThatLeft*:Split.RanksMayExit*:Messages.ThatNobody*'
SHOAL_REQUIRE_RDMA=1 "$1/collectives_test" --gtest_filter="$departures"
[[ $filter == *-* ]] && filter+=:$departures || filter+=-$departures

verbs_packets() { cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts; }
tcp_segments() { awk '$1 == "Tcp:" { sent = $12 } END { print sent }' /proc/net/snmp; }
verbs=$(verbs_packets) tcp=$(tcp_segments)
# Given no interface, TCP does not even watch for dead ranks.
UCX_NET_DEVICES=rxe0:1 SHOAL_REQUIRE_RDMA=1 "$1/collectives_test" --gtest_filter="$filter"
verbs=$(($(verbs_packets) - verbs)) tcp=$(($(tcp_segments) - tcp))

echo "The collective tests sent $verbs packets over verbs and $tcp over TCP."
((verbs > 0 && tcp == 0))
