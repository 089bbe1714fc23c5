/* The layout of the Hugging Face cache, which huggingface_hub defines:
 *
 *     .locks/models--OWNER--NAME/HASH.lock    held with flock while that blob is written
 *     models--OWNER--NAME/
 *         blobs/HASH                          contents; HASH.incomplete while they arrive
 *         snapshots/COMMIT/FILE               links to blobs
 *         trees/COMMIT.json                   every file of the commit, cached or not
 *         refs/REVISION                       the current commit of a branch or a tag
 */
#pragma once

#include <stdint.h>

#include "base/file.h"
#include "base/json.h"

enum { SHORT_COMMIT_DIGITS = 7, SHA1_DIGITS = 40, SHA256_DIGITS = 64 };

#define REPOSITORY_PREFIX "models--"

typedef struct repository {
    const char *id;       /* borrowed */
    const char *revision; /* borrowed: the branch, tag or commit that is wanted */
    path cache;           /* the root of all repositories */
    path folder;          /* models--OWNER--NAME */
    path locks;           /* .locks/models--OWNER--NAME */
} repository;

typedef struct revision {
    const repository *repo;
    char commit[SHA1_DIGITS + 1];
    path snapshot;
    json_object *files; /* the listing, by name; NULL if it is not known */
    path donor;         /* a folder that may have some of its files already; or empty */
} revision;

typedef struct hub_file {
    const char *name; /* borrowed */
    const char *hash; /* borrowed from the listing: a SHA-256, or else git's SHA-1 */
    uint64_t size;
} hub_file;

bool hash_is_valid(const char *text, size_t digits); /* takes NULL */
bool id_is_valid(const char *id);                    /* as "name" or "owner/name" */

/* Works out the paths, and touches nothing. `id` must be valid. */
mach_status repository_locate(const char *id, repository *out, mach_err *err); /* at its main revision */

/* Points it at another cache. */
mach_status repository_move(repository *repo, const path *cache, mach_err *err);

/* With its listing, if that is cached. `commit` must be valid. Release it with revision_close. */
mach_status revision_open(const repository *repo, const char *commit, revision *out, mach_err *err);
bool revision_open_current(const repository *repo, revision *out);
void revision_close(revision *r);

mach_status revision_save_listing(const revision *r, mach_err *err);
mach_status revision_make_current(const revision *r, mach_err *err);

/* False unless the listing has the file, with a size and a checksum. */
bool revision_find(const revision *r, const char *name, hub_file *out);

/* Whether the snapshot has the file at its listed size. */
bool revision_holds(const revision *r, const hub_file *file);

/* -1 if there is no such file. Links are followed. */
int64_t file_size(const char *name);
