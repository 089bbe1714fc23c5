/* Numbers distinct strings of bytes from 0 up, in the order that they are first seen. */
#pragma once

#include "grammar/budget.h"

typedef struct catalog_entry {
    const void *key; /* a copy, aligned for any type */
    uint32_t size, hash;
    void *value; /* the caller's; at first NULL */
} catalog_entry;

/* Starts as {.budget = ..., .arena = ...}. */
typedef struct catalog {
    budget *budget;
    arena *arena;
    LIST(catalog_entry) entries;
    uint32_t *slots; /* an entry's number plus one, or 0 */
    uint32_t slot_count;
} catalog;

uint32_t catalog_add(catalog *c, const void *key, size_t size);

/* The key's value, or NULL. */
void *catalog_get(const catalog *c, const void *key, size_t size);
void catalog_put(catalog *c, const void *key, size_t size, const void *value);
