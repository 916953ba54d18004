#pragma once

#include <memory>
#include <vector>

#include "rendezvous/store/deadline.h"
#include "shoal/launch.h"

namespace shoal::launch {

// Where a store may be: on any of the hosts, at any of the ports.
struct StoreAddresses {
  std::vector<std::string> hosts;
  std::vector<int> ports;
  std::string job;
};

// From "secret,port,address,address...", which rank 0 has broadcast.
StoreAddresses parse_announcement(const std::string& text);

// Tries them in turn until one admits this rank.
std::unique_ptr<Store> join_store(const Launch& launch, const StoreAddresses& where,
                                  const Deadline& deadline);

}  // namespace shoal::launch
