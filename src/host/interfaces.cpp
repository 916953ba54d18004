#include "host/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <bit>
#include <format>
#include <fstream>
#include <memory>

#include "base/descriptor.h"
#include "base/fail.h"
#include "base/join.h"

namespace shoal::host {
namespace {

std::span<const unsigned char> bytes_of(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    const auto& ipv4 = reinterpret_cast<const sockaddr_in&>(address).sin_addr;
    return {reinterpret_cast<const unsigned char*>(&ipv4), sizeof ipv4};
  }
  return reinterpret_cast<const sockaddr_in6&>(address).sin6_addr.s6_addr;
}

std::string text_of(const sockaddr& address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(address.sa_family, bytes_of(address).data(), text.data(), text.size());
  return text.data();
}

bool is_ipv6(const std::string& address) {
  return address.contains(':');
}

bool serves_containers(const std::string& name) {
  return std::ranges::any_of(
      std::array{"docker", "br-", "virbr", "cni", "flannel", "podman", "lxc", "lxd", "kube"},
      [&](const char* prefix) { return name.starts_with(prefix); });
}

}  // namespace

bool Interface::is_beside(const std::string& other) const {
  const int family = is_ipv6(address) ? AF_INET6 : AF_INET;
  std::array<unsigned char, 16> mine{};
  std::array<unsigned char, 16> theirs{};
  inet_pton(family, address.c_str(), mine.data());
  if (inet_pton(family, other.c_str(), theirs.data()) != 1) return false;
  for (int bit = 0; bit < prefix_bits; ++bit) {
    if (((mine.at(bit / 8) ^ theirs.at(bit / 8)) & (0x80 >> bit % 8)) != 0) return false;
  }
  return true;
}

std::vector<Interface> interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) fail_system("list the network interfaces");
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const sockaddr* address = entry->ifa_addr;
    if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6) ||
        (entry->ifa_flags & IFF_RUNNING) == 0 || text_of(*address).starts_with("fe80:")) {
      continue;
    }
    int bits = 0;
    for (const unsigned char byte : bytes_of(*entry->ifa_netmask)) bits += std::popcount(byte);
    const std::string label = entry->ifa_name;  // "eth0:1" is an alias of eth0.
    found.push_back({label.substr(0, label.find(':')), text_of(*address), bits,
                     (entry->ifa_flags & IFF_LOOPBACK) != 0});
  }
  std::ranges::sort(found, {}, [](const Interface& one) {
    return std::tuple(one.is_loopback, serves_containers(one.name), is_ipv6(one.address),
                      one.address);
  });
  return found;
}

std::vector<Interface> pick_interfaces(std::vector<Interface> all, std::vector<std::string> list) {
  if (list.empty()) return all;
  const std::string given = join(list, ",");
  const bool excludes = list[0].starts_with('^');
  std::vector<Interface> picked;
  std::vector<Interface> others = all;
  for (std::string& item : list) {
    if (excludes && item.starts_with('^')) item.erase(0, 1);
    // "eth1" does not mean eth10 on a machine that has both.
    const bool is_whole = std::ranges::count(all, item, &Interface::name) != 0;
    std::erase_if(others, [&](const Interface& one) {
      const bool matches =
          one.address == item || (is_whole ? one.name == item : one.name.starts_with(item));
      if (matches) picked.push_back(one);
      return matches;
    });
  }
  if (excludes) picked = others;
  if (picked.empty()) {
    fail(ErrorKind::invalid_argument,
         "SHOAL_INTERFACES is \"{}\", which {} interface of {}. It has {}.", given,
         excludes ? "leaves no" : "matches no", host_name(), describe(all));
  }
  return picked;
}

std::optional<std::string> source_towards(const std::string& host) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), "9", &hints, &first) != 0) return std::nullopt;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    // Connecting a datagram socket only looks up the route.
    const Descriptor probe(socket(entry->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage{};
    auto* source = reinterpret_cast<sockaddr*>(&storage);
    socklen_t size = sizeof storage;
    if (connect(probe.get(), entry->ai_addr, entry->ai_addrlen) == 0 &&
        getsockname(probe.get(), source, &size) == 0) {
      return text_of(*source);
    }
  }
  return std::nullopt;
}

std::string describe(std::span<const Interface> interfaces) {
  std::vector<std::string> items;
  for (const Interface& one : interfaces)
    items.push_back(std::format("{} ({})", one.name, one.address));
  return items.empty() ? "none that is up" : join(items, ", ");
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string kernel_id() {
  std::string id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id;
}

}  // namespace shoal::host
