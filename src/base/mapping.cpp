#include "base/mapping.h"

#include <sys/mman.h>

#include "base/fail.h"

namespace shoal {

std::size_t page_size() {
  return static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
}

Descriptor make_memory_file(const char* label) {
  Descriptor file(memfd_create(label, MFD_CLOEXEC));
  if (!file) fail_system("create shared memory");
  return file;
}

void resize(const Descriptor& file, std::size_t bytes) {
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) fail_system("grow shared memory");
}

Mapping::Mapping(int file, std::uint64_t offset, std::size_t bytes)
    : Mapping(MAP_SHARED, file, offset, bytes) {}

Mapping Mapping::copy_on_write(int file, std::size_t bytes) {
  return {MAP_PRIVATE | MAP_NORESERVE, file, 0, bytes};
}

Mapping Mapping::anonymous(std::size_t bytes) {
  return {MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0, bytes};
}

Mapping::Mapping(int flags, int file, std::uint64_t offset, std::size_t bytes) {
  void* data =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, static_cast<off_t>(offset));
  if (data == MAP_FAILED) fail_system(std::format("map {} bytes of memory", bytes));
  data_ = {static_cast<std::byte*>(data), Unmap{bytes}};
}

void Mapping::remap(int file, bool is_copy_on_write) const {
  const int flags = MAP_FIXED | (is_copy_on_write ? MAP_PRIVATE | MAP_NORESERVE : MAP_SHARED);
  if (mmap(data(), size(), PROT_READ | PROT_WRITE, flags, file, 0) == MAP_FAILED) {
    fail_system("map shared memory");
  }
}

void Mapping::Unmap::operator()(std::byte* data) const {
  munmap(data, bytes);
}

}  // namespace shoal
