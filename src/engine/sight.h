/* Pictures in prompts: encoding them between steps, and putting them into steps. For the engine's thread
 * only. */
#pragma once

#include "engine/batch.h"
#include "model/tower.h"

typedef struct sight {
    backend *backend;
    vision_options options; /* without weights if it sees nothing ... */
    mach_error blind;       /* ... for this reason */
    tower *tower;           /* from the first picture on */
    picture *in_hand;       /* held while it is being encoded; or NULL */
    tower_pass pass;
    uint64_t encoded; /* pictures so far */

    int32_t (*places)[ROPE_AXES]; /* [max_rows], as in a step */
    const float **embeddings;
} sight;

/* Takes the tower's share out of the back end's `memory_for_blocks`, unless that would leave too little for
 * the context. Any thread may then read the first three members. Close it even if this fails. */
mach_status sight_open(sight *s, backend *b, const engine_options *options, mach_error *err);
void sight_close(sight *s);

/* Whether the tower can take the request's pictures. Any thread may ask. */
mach_status sight_check(const sight *s, const engine_request *r, mach_error *err);

/* The next picture that a sequence cannot pass until it is encoded; or NULL. */
const placed_picture *sight_awaited(const sequence *q);

/* The one of these sequences, which are in order of arrival, whose picture has its turn; or NULL. */
sequence *sight_choose(sight *s, sequence *const *running, int count);

/* Works on the picture that `q` awaits, until it is done or has had about so many seconds. */
mach_status sight_encode(sight *s, const sequence *q, double seconds, mach_error *err);

/* Completes a step that has rows of sequences with pictures. Any other stays as it is. */
void sight_show(sight *s, batch *b);

/* `length`, unless so many tokens end too early in a picture to spell its whole digest: then the picture's
 * start. */
int sight_certain_length(const engine_request *r, int length);
