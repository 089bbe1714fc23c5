/* Which of a repository's files Mach needs, as its model source says, and whether a snapshot has them. */
#pragma once

#include "checkpoint/model_source.h"
#include "hub/cache.h"

/* All zero is an empty one. Valid while its revision is open. */
typedef struct selection {
    const model_source *source; /* NULL until a group is added */
    file_list names;            /* which the items borrow */
    hub_file *items;
    size_t count;
    size_t capacity;
    uint64_t bytes; /* of all items */
} selection;

/* Appends a group. The revision must have its listing. Every name that results is safe in a path and a URL.
 */
mach_status selection_add(selection *s, const revision *r, file_group group, mach_err *err);
void selection_free(selection *s);

/* These two read the snapshot's FILES_CONFIG. The first fails if Mach cannot run the model. */
mach_status revision_preview(const revision *r, model_preview *out, mach_err *err);
bool revision_is_draft(const revision *r);

/* Whether the snapshot has every file that the model is read from. The second also accepts a file's
 * substitute (see model_source.h). A snapshot that another tool left without a listing is judged by opening
 * it. */
bool revision_is_whole(const revision *r);
bool revision_is_usable(const revision *r);

/* The current revision if it is usable, or else for the main branch the latest one that is: another tool may
 * have moved the reference for the sake of a single file. A short commit, as `mach list` shows it, names its
 * snapshot. */
bool revision_open_usable(const repository *repo, revision *out);
