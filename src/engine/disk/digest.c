/* xxHash is compiled in from its header, so there is no library to link or to install. */
#include "engine/disk/digest.h"

#ifdef MACH_ENGINE_ONLY

const bool digest_available = false;

digest digest_extend(digest before, const void *bytes, size_t size) {
    (void)bytes, (void)size;
    return before;
}

#else

#define XXH_INLINE_ALL
#include <xxhash.h>

const bool digest_available = true;

digest digest_extend(digest before, const void *bytes, size_t size) {
    XXH128_hash_t own = XXH3_128bits(bytes, size);
    const uint64_t both[] = {before.high, before.low, own.high64, own.low64};
    XXH128_hash_t joined = XXH3_128bits(both, sizeof both);
    return (digest){joined.high64, joined.low64};
}

#endif
