/* The files count by their contents alone, so a model may be moved, copied or downloaded again. Reading them
 * takes long, so their digest is noted in the cache, under a key that any change to one of them alters. */
#include "engine/disk/fingerprint.h"

#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/platform.h"
#include "base/pool.h"
#include "engine/disk/record.h"
#ifdef __GLIBC__
#include <gnu/libc-version.h>
#endif

extern const char build_digest[]; /* see build_digest.cmake */

enum { PIECE_BYTES = 256 << 10, DEEPEST_FOLDER = 2 }; /* as in packed/experts/ */

/* A file that changed more recently could change again and keep its times, which may be this coarse. */
enum { SETTLED_SECONDS = 2 };

typedef struct file_digest {
    digest digest;
    mach_error failure;
} file_digest;

typedef struct hashing {
    glob_t names;
    file_digest *files;
    char *pieces; /* [threads][PIECE_BYTES] */
} hashing;

static void hash_file(void *context, int index, int thread) {
    hashing *h = context;
    const char *name = h->names.gl_pathv[index];
    file_digest *out = &h->files[index];
    char *piece = h->pieces + (size_t)thread * PIECE_BYTES;
    if (!path_is_file(name)) return;
    int file = open(name, O_RDONLY | O_CLOEXEC);
    ssize_t size = -1;
    while (file >= 0 && (size = read(file, piece, PIECE_BYTES)) > 0)
        out->digest = digest_extend(out->digest, piece, (size_t)size);
    if (size < 0) file_error("read", name, &out->failure);
    if (file >= 0) close(file);
}

/* Adds to `names`. */
static mach_status find_files(const char *folder, glob_t *names, mach_error *err) {
    static const char *const endings[] = {"safetensors", "json"};
    buffer stem = {0};
    for (const char *c = folder; *c; c++) buffer_printf(&stem, strchr("*?[\\", *c) ? "\\%c" : "%c", *c);
    mach_status status = MACH_OK;
    for (int depth = 0, flags = names->gl_pathc ? GLOB_APPEND : 0; depth <= DEEPEST_FOLDER; depth++) {
        buffer_puts(&stem, "/*");
        for (size_t i = 0; i < COUNT_OF(endings) && status == MACH_OK; i++, flags = GLOB_APPEND) {
            path pattern;
            status =
                stem.failed ? FAIL_MEMORY(err) : path_format(&pattern, err, "%s.%s", stem.data, endings[i]);
            if (status == MACH_OK && glob(pattern.text, flags, NULL, names) == GLOB_NOSPACE)
                status = FAIL_MEMORY(err);
        }
    }
    buffer_free(&stem);
    if (status != MACH_OK || names->gl_pathc) return status;
    return FAIL(err, MACH_ERR_NOT_FOUND, "there are no weights in %s to key the disk cache by", folder);
}

static mach_status hash_files(hashing *h, digest *d, mach_error *err) {
    int count = (int)h->names.gl_pathc, threads = MIN(platform_cores(), count);
    h->files = calloc((size_t)count, sizeof *h->files);
    h->pieces = malloc((size_t)threads * PIECE_BYTES);
    if (!h->files || !h->pieces) return FAIL_MEMORY(err);
    pool *workers;
    TRY(pool_open(threads, &workers, err));
    pool_run(workers, count, hash_file, h);
    pool_close(workers);
    for (const file_digest *f = h->files; f < h->files + count; f++) {
        if (f->failure.status != MACH_OK) return FAIL(err, f->failure.status, "%s", f->failure.message);
        *d = digest_extend(*d, &f->digest, sizeof f->digest);
    }
    return MACH_OK;
}

/* Copying tools put back a file's time of modification, but none can put back that of its status change. */
static record note_for(const glob_t *names, bool *settled) {
    record note = {.name = {.kind = RECORD_MODEL, .end = (int)names->gl_pathc}, .size = sizeof(digest)};
    int64_t now = folder_now() / NANOSECONDS;
    *settled = true;
    for (size_t i = 0; i < names->gl_pathc; i++) {
        struct stat s;
        if (stat(names->gl_pathv[i], &s) != 0) continue;
        const int64_t facts[] = {(int64_t)s.st_dev, (int64_t)s.st_ino, s.st_size,        s.st_mtim.tv_sec,
                                 s.st_mtim.tv_nsec, s.st_ctim.tv_sec,  s.st_ctim.tv_nsec};
        note.name.key = digest_extend(note.name.key, facts, sizeof facts);
        *settled &= s.st_ctim.tv_sec + SETTLED_SECONDS < now;
    }
    return note;
}

/* A note that cannot be read or written costs only time. */
static mach_status digest_files(hashing *h, const char *cache_folder, digest *out, record_name *name,
                                mach_error *err) {
    bool settled;
    record note = note_for(&h->names, &settled);
    *name = note.name;
    if (record_read(cache_folder, &note, out, NULL) == MACH_OK) return MACH_OK;
    *out = (digest){0};
    TRY(hash_files(h, out, err));
    int lock;
    if (settled && folder_lock(cache_folder, &lock, NULL) == MACH_OK) {
        record_write(cache_folder, &note, out, folder_now(), NULL);
        close(lock);
    }
    return MACH_OK;
}

static digest with_text(digest d, const char *text) {
    return digest_extend(d, text, strlen(text));
}

mach_status fingerprint_make(const backend *b, const char *model_folder, const char *draft_folder,
                             const char *cache_folder, digest *out, record_name *note, mach_error *err) {
    digest d = with_text(with_text((digest){0}, build_digest), b->device);
    d = digest_extend(d, b->description, strcspn(b->description, ",")); /* threads change no bits */
    d = digest_extend(d, b->block_bytes, sizeof b->block_bytes);
#ifdef __GLIBC__
    d = with_text(d, gnu_get_libc_version()); /* for its exponentials and sines */
#endif
    hashing h = {0};
    digest files = {0};
    mach_status status = find_files(model_folder, &h.names, err);
    if (status == MACH_OK && draft_folder) status = find_files(draft_folder, &h.names, err);
    if (status == MACH_OK) status = digest_files(&h, cache_folder, &files, note, err);
    free(h.pieces);
    free(h.files);
    globfree(&h.names);
    *out = digest_extend(d, &files, sizeof files);
    return status;
}
