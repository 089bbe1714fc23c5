/* Which of a repository's files Mach needs, and whether a snapshot has them. */
#pragma once

#include "hub/cache.h"

/* Starts as {0}; free `items`. Valid while its revision is open. */
typedef struct selection {
    hub_file *items;
    size_t count, capacity;
    uint64_t bytes;
} selection;

typedef enum {
    FILES_OUTLINE, /* the small ones that say what the model is, and where its weights are */
    FILES_TEXT,    /* tokenizer, template and sampling defaults */
    FILES_WEIGHTS, /* the outline must be in the snapshot, since shards are named by an index */
    FILES_GOLDENS,
} file_group;

/* Appends a group. The revision must have its listing. Every name that results is safe in a path and a URL.
 */
mach_status selection_add(selection *s, const revision *r, file_group group, mach_error *err);

bool revision_is_packed(const revision *r);
bool revision_is_draft(const revision *r); /* by the snapshot's outline */

/* Fails if the snapshot's outline describes a model that Mach cannot run. */
mach_status revision_check_support(const revision *r, mach_error *err);

/* Judged by the listing. A snapshot that another tool left without one is judged by opening it. */
bool revision_is_whole(const revision *r);

/* The current revision if it is whole, or else the latest whole one: another tool may have moved the
 * reference for the sake of a single file. */
bool revision_open_whole(const repository *repo, revision *out);
