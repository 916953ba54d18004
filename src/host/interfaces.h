#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shoal::host {

// One address of a network interface that is up. Addresses are text, as inet_ntop gives it.
struct Interface {
  // Whether `other` is on this address's subnet.
  [[nodiscard]] bool is_beside(const std::string& other) const;

  std::string name;
  std::string address;
  int prefix_bits = 0;
  bool is_loopback = false;
};

// The likeliest to lead to other machines first: bridges for containers come last.
std::vector<Interface> interfaces();

// Those that a list of names, starts of names and addresses picks, in its order. If it starts with
// "^", the others. Throws, naming the real ones, if that leaves none.
std::vector<Interface> pick_interfaces(std::vector<Interface> all, std::vector<std::string> list);

// The address of ours that packets to `host` would come from. Sends nothing.
std::optional<std::string> source_towards(const std::string& host);

// "eth0 (10.0.0.7), lo (127.0.0.1)"
std::string describe(std::span<const Interface> interfaces);

std::string host_name();

// The same in all containers and namespaces of one running kernel.
std::string kernel_id();

}  // namespace shoal::host
