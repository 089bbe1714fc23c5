/* Which addresses are the public internet's: all but those that IANA sets aside. */
#include <netinet/in.h>

#include "base/number.h"
#include "server/fetch.h"

typedef struct block {
    uint8_t prefix[12];
    int bits;
} block;

static bool is_within(const uint8_t *address, const block *blocks, size_t count) {
    for (const block *b = blocks; b < blocks + count; b++) {
        int whole = b->bits / 8, rest = b->bits % 8;
        if (memcmp(address, b->prefix, whole) == 0 &&
            (!rest || (address[whole] ^ b->prefix[whole]) >> (8 - rest) == 0))
            return true;
    }
    return false;
}

static bool is_public_v4(const uint8_t *address) {
    static const block reserved[] = {
        {{0}, 8},             /* this host */
        {{10}, 8},            /* private */
        {{100, 64}, 10},      /* behind a carrier's NAT, and overlay networks */
        {{127}, 8},           /* loopback */
        {{169, 254}, 16},     /* link-local */
        {{172, 16}, 12},      /* private */
        {{192, 0, 0}, 24},    /* for protocols */
        {{192, 0, 2}, 24},    /* for documentation */
        {{192, 88, 99}, 24},  /* 6to4 relays */
        {{192, 168}, 16},     /* private */
        {{198, 18}, 15},      /* for benchmarks */
        {{198, 51, 100}, 24}, /* for documentation */
        {{203, 0, 113}, 24},  /* for documentation */
        {{224}, 3},           /* multicast, reserved and broadcast */
    };
    return !is_within(address, reserved, COUNT_OF(reserved));
}

static bool is_public_v6(const uint8_t *address) {
    static const block around_v4[] = {
        {{[10] = 0xFF, 0xFF}, 96},   /* mapped */
        {{0, 0x64, 0xFF, 0x9B}, 96}, /* NAT64 */
    };
    static const block global = {{0x20}, 3};
    static const block reserved[] = {
        {{0x20, 0x01}, 23},             /* for protocols, among them Teredo's tunnels */
        {{0x20, 0x01, 0x0D, 0xB8}, 32}, /* for documentation */
        {{0x20, 0x02}, 16},             /* 6to4's tunnels */
        {{0x3F, 0xFF}, 20},             /* for documentation */
    };
    if (is_within(address, around_v4, COUNT_OF(around_v4))) return is_public_v4(address + 12);
    return is_within(address, &global, 1) && !is_within(address, reserved, COUNT_OF(reserved));
}

bool address_is_public(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return is_public_v4((const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr);
    return address->sa_family == AF_INET6 &&
           is_public_v6(((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr);
}
