#include "training/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shoal::training {

std::uint64_t digest_of(Input array) {
  return XXH3_64bits(array.data, array.bytes());
}

}  // namespace shoal::training
