/* A quarter of the memory is for bodies, and the rest for preparing them. Large requests never get all of
 * either, so small ones pass them. */
#include "server/intake.h"

#include "base/number.h"
#include "server/exchange.h"

enum {
    SMALL_BODY_BYTES = 1 << 20,
    SMALL_BODIES = 8, /* that there is always room for */

    /* Bytes of memory, in the request's tree and then the template's. */
    COST_OF_BYTE = 12,
    COST_OF_VALUE = 200,
    COST_OF_CONTAINER = 1600,
};

void intake_init(intake *in, size_t bytes) {
    atomic_init(&in->body_bytes, 0);
    gate_init(&in->large, 0);
    gate_init(&in->small, 0);
    intake_resize(in, bytes);
}

void intake_resize(intake *in, size_t bytes) {
    const size_t least = MAX_BODY_BYTES + 2 * SMALL_BODIES * SMALL_BODY_BYTES;
    const size_t for_preparing = MAX(bytes - bytes / 4, least), for_large = for_preparing - for_preparing / 4;
    in->max_body_bytes = MAX(bytes / 4, least);
    in->max_small_cost = for_large / 8;
    gate_resize(&in->large, for_large);
    gate_resize(&in->small, for_preparing / 4);
}

void intake_destroy(intake *in) {
    gate_destroy(&in->small);
    gate_destroy(&in->large);
}

mach_status intake_receive(intake *in, size_t size, size_t more, mach_err *err) {
    size_t spared = size + more > SMALL_BODY_BYTES ? SMALL_BODIES * SMALL_BODY_BYTES : 0;
    if (atomic_fetch_add(&in->body_bytes, more) + more + spared <= in->max_body_bytes) return MACH_OK;
    in->body_bytes -= more;
    return FAIL(err, MACH_ERR_BUSY, "the server is receiving too many large requests at once; try again");
}

void intake_release(intake *in, size_t size) {
    in->body_bytes -= size;
}

/* Commas and brackets inside strings count too, which errs on the safe side. */
intake_claim intake_claim_for(intake *in, const buffer *body) {
    size_t values = 0, containers = 0;
    for (size_t i = 0; i < body->size; i++) {
        values += body->data[i] == ',';
        containers += body->data[i] == '{' || body->data[i] == '[';
    }
    const size_t cost = COST_OF_BYTE * body->size + COST_OF_VALUE * values + COST_OF_CONTAINER * containers;
    return (intake_claim){.gate = cost > in->max_small_cost ? &in->large : &in->small, .cost = cost};
}
