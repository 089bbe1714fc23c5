/* The hash behind the vocabulary's table and a template's mappings. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* FNV-1a, folded so that the low bits depend on all the others. */
static inline uint64_t hash_bytes(const char *bytes, size_t size) {
    uint64_t hash = 0xCBF29CE484222325U;
    for (size_t i = 0; i < size; i++) hash = (hash ^ (unsigned char)bytes[i]) * 0x100000001B3U;
    return hash ^ hash >> 32;
}
