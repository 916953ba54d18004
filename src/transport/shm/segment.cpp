#include "transport/shm/segment.h"

#include <sys/stat.h>

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "base/process.h"

namespace shoal::shm {
namespace {

// Ranks that are threads of one process use the same addresses, so that a race detector can follow
// them.
std::shared_ptr<const Mapping> map_once(const Descriptor& file, std::size_t bytes) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) fail_system("inspect shared memory");
  return per_process<WeakTable<const Mapping>>().find_or(
      status.st_ino, [&] { return std::make_shared<const Mapping>(file.get(), 0, bytes); });
}

}  // namespace

void FixedString::set(std::string_view text) {
  characters[text.copy(characters.data(), characters.size() - 1)] = '\0';
}

// The pair slots that a rank works on should fit its L2 cache together, but not be so small that
// waiting outweighs copying, and never total over 4 MiB.
Segment::Layout::Layout(std::size_t ranks)
    : pair_slot_bytes(
          std::bit_floor(std::min(std::max(256 * kib / ranks, 32 * kib), 4 * mib / ranks))),
      ring_bytes(std::min(pair_slot_bytes, 32 * kib)),
      bulk_slot_bytes(std::bit_floor(std::min(32 * kib, 4 * mib / ranks / bulk_slots_each))),
      members(sizeof(Common)),
      cursors(members + ranks * sizeof(Member)),
      pair_slots(round_up(cursors + ranks * ranks * sizeof(RingCursors), page_size())),
      broadcast_slots(pair_slots + ranks * ranks * pair_slot_bytes),
      rings(broadcast_slots + ranks * 2 * broadcast_slot_bytes),
      bulk_slots(rings + ranks * ranks * ring_bytes),
      eager_slots(bulk_slots + ranks * ranks * bulk_slots_each * bulk_slot_bytes),
      table(eager_slots + ranks * eager_bytes),
      end(table + table_bytes) {}

Descriptor Segment::make_file(int ranks) {
  constexpr int most_ranks = 1024;
  if (ranks > most_ranks) {
    fail(ErrorKind::invalid_argument, "a group has at most {} ranks on a node, not {}", most_ranks,
         ranks);
  }
  Descriptor file = make_memory_file("shoal-group");
  resize(file, Layout(ranks).end);
  return file;
}

Segment::Segment(const Descriptor& file, int ranks)
    : ranks_(ranks),
      layout_(ranks),
      mapping_(map_once(file, layout_.end)),
      base_(mapping_->data()) {}

}  // namespace shoal::shm
