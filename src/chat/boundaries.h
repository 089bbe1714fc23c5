/* Where a later prompt is likely to part from this one. It goes by the tokens alone, so it serves every
 * template and raw prompts too. */
#pragma once

#include "chat/model.h"

/* Starts as {0}; the owner frees `items`. */
typedef struct boundary_list {
    boundary *items;
    size_t count, capacity;
} boundary_list;

mach_status boundaries_find(const mach_model *m, const token_list *prompt, boundary_list *out,
                            mach_error *err);
