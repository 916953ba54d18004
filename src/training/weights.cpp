#include "training/weights.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <cstring>
#include <optional>

#include "base/fail.h"
#include "base/numbers.h"
#include "collectives/node/share_file.h"
#include "training/digest.h"

namespace shoal::training {
namespace {

// The runs of bytes in a copy-on-write view that no longer come from its file, if the kernel says.
std::optional<std::vector<Range>> find_copied_pages(const Mapping& view) {
  constexpr std::uint64_t present = 1ULL << 63;
  constexpr std::uint64_t swapped = 1ULL << 62;
  constexpr std::uint64_t from_file = 1ULL << 61;
  const Descriptor pagemap(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  const std::size_t page = page_size();
  const std::size_t first_page = reinterpret_cast<std::uintptr_t>(view.data()) / page;
  const std::size_t pages = view.size() / page;

  std::vector<Range> runs;
  std::array<std::uint64_t, 4096> entries;
  for (std::size_t done = 0; done < pages; done += entries.size()) {
    const auto batch = std::span(entries).first(std::min(entries.size(), pages - done));
    const auto position = static_cast<off_t>((first_page + done) * sizeof entries[0]);
    if (pread(pagemap.get(), batch.data(), batch.size_bytes(), position) !=
        static_cast<ssize_t>(batch.size_bytes())) {
      return std::nullopt;
    }
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if ((batch[i] & (present | swapped)) == 0 || (batch[i] & from_file) != 0) continue;
      const std::size_t start = (done + i) * page;
      if (runs.empty() || runs.back().last != start) runs.push_back({start, start});
      runs.back().last += page;
    }
  }
  return runs;
}

// POSIX leaves all of this open, and sandboxes and emulators differ from Linux.
bool views_behave() {
  const std::size_t page = page_size();
  const Descriptor file = make_memory_file("shoal-self-test");
  resize(file, 2 * page);
  const Mapping settled_view(file.get(), 0, 2 * page);
  const auto visible_view = Mapping::copy_on_write(file.get(), 2 * page);
  auto* settled = reinterpret_cast<volatile char*>(settled_view.data());
  auto* visible = reinterpret_cast<volatile char*>(visible_view.data());

  if (visible[0] != 0) return false;
  visible[page] = 1;
  settled[0] = 2;
  if (visible[0] != 2 || settled[page] != 0) return false;
  const auto copied = find_copied_pages(visible_view);
  if (!copied || copied->size() != 1 || copied->front().first != page) return false;
  settled[page] = 3;
  return madvise(visible_view.data(), 2 * page, MADV_DONTNEED) == 0 && visible[page] == 3;
}

}  // namespace

WeightBlock::WeightBlock(Exchange& exchange, std::size_t bytes, bool allow_sharing)
    : is_alone_(exchange.size() == 1) {
  bytes = round_up(std::max<std::size_t>(bytes, 1), page_size());
  std::array<std::uint8_t, 1> usable{allow_sharing && !is_alone_ && views_behave()};
  exchange.all_reduce(usable, ReduceOp::min);
  if (usable[0] == 0) {
    settled_ = Mapping::anonymous(bytes);
    return;
  }
  is_shared_ = exchange.node() != nullptr;
  const Descriptor file = make_file(exchange, bytes);
  settled_ = Mapping(file.get(), 0, bytes);
  visible_ = Mapping::copy_on_write(file.get(), bytes);
}

Descriptor WeightBlock::make_file(Exchange& exchange, std::size_t bytes) const {
  Descriptor file;
  if (!is_shared_ || exchange.node()->rank() == 0) {
    file = make_memory_file("shoal-weights");
    resize(file, bytes);
  }
  return is_shared_ ? share_file(*exchange.node(), std::move(file)) : std::move(file);
}

void WeightBlock::move_to_new_file(Exchange& exchange) {
  if (!has_two_views()) return;
  forks_ = forks();
  next_file_ = make_file(exchange, bytes());
  const std::size_t sharers = is_shared_ ? exchange.node()->size() : 1;
  const std::size_t turn = is_shared_ ? exchange.node()->rank() : 0;
  const Range part{bytes() * turn / sharers, bytes() * (turn + 1) / sharers};
  const Mapping copy(next_file_.get(), 0, bytes());
  std::copy_n(settled() + part.first, part.count(), copy.data() + part.first);
  if (is_shared_) exchange.node()->barrier();
  settled_.remap(next_file_.get(), false);
}

bool WeightBlock::find_edits() {
  if (is_alone_) return false;
  auto runs = has_two_views() ? find_copied_pages(visible_) : std::vector<Range>{{0, bytes()}};
  if (!runs) fail_system("read /proc/self/pagemap");
  edited_ = std::move(*runs);
  return !edited_.empty();
}

// Page by page. One that was written to but holds the same values is no edit.
template <class Visit>
void WeightBlock::for_each_edit(Range bytes, const Visit& visit) const {
  const std::size_t page = page_size();
  auto run = std::ranges::upper_bound(edited_, bytes.first, {}, &Range::last);
  for (; run != edited_.end() && run->first < bytes.last; ++run) {
    const Range overlap = bytes.within(*run);
    for (std::size_t start = round_down(overlap.first, page); start < overlap.last; start += page) {
      const Range part = overlap.within({start, start + page});
      if (!has_two_views() ||
          std::memcmp(visible() + part.first, settled() + part.first, part.count()) != 0) {
        visit(part);
      }
    }
  }
}

std::uint64_t WeightBlock::hash_edits(Range bytes) const {
  std::uint64_t hash = 0;
  for_each_edit(bytes, [&](Range part) {
    hash = scramble(hash + part.first) +
           digest_of({visible() + part.first, part.count(), DataType::byte});
  });
  return hash;
}

void WeightBlock::settle_edits(Range bytes) const {
  if (!has_two_views()) return;
  for_each_edit(bytes, [&](Range part) {
    std::memcpy(settled() + part.first, visible() + part.first, part.count());
  });
}

void WeightBlock::drop_edits() {
  if (next_file_) visible_.remap(std::exchange(next_file_, {}).get(), true);
  for (const Range& run : std::exchange(edited_, {})) {
    if (has_two_views() && madvise(visible() + run.first, run.count(), MADV_DONTNEED) != 0) {
      fail_system("rejoin edited weights to the shared ones (is the memory locked?)");
    }
  }
}

}  // namespace shoal::training
