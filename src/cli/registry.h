/* This user's running servers. Each keeps a file of JSON in the folder `servers` of Mach's cache, and holds a
 * record lock on it. So a server that died in any way is known to be gone, and a live one's process id comes
 * from the kernel, not from the file. */
#pragma once

#include <sys/types.h>

#include "base/file.h"

typedef enum { SERVER_LOADING, SERVER_READY, SERVER_UNLOADED, SERVER_STATES } server_state;
extern const char *const server_state_names[SERVER_STATES];

typedef struct server_record {
    pid_t pid;
    int port;
    char url[320];
    server_state state;
    path model_id;
    path repository; /* that it was told to serve, with any revision; empty for a folder */
    path directory;  /* of the model, without links; empty until it is downloaded */
    uint64_t stamp;  /* checkpoint_stamp of the files that it last loaded */
    bool no_images;
    char device[32]; /* as it was asked for, until the model is loaded */
    int context;     /* 0 until then */
    path file;       /* that the record was read from */
} server_record;

/* A server's own entry. All zero is none. */
typedef struct registration {
    path name;
    int file;
    size_t size; /* of the longest record so far */
} registration;

/* Makes or rewrites the entry. A server that has nowhere to write runs unlisted. */
void registration_update(registration *r, const server_record *record);
void registration_close(registration *r);

/* In order of port. The caller frees `*records`. Not for a server that has its entry: reading that would drop
 * its lock. */
mach_status registry_list(server_record **records, size_t *count, mach_err *err);

/* False once that server has ended, even if another has its port. */
bool registry_is_alive(const server_record *record);

/* Returns once that server has closed its entry, or has died. */
void registry_await_end(const server_record *record);
