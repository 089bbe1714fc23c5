/* /v1/cache/warm_prefix: a POST prefills a chat request and generates nothing, and a GET tells how far that
 * has come. */
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/platform.h"
#include "server/dialect.h"
#include "server/endpoints.h"
#include "server/openai.h"
#include "server/warmups.h"

static const double PATIENCE_SECONDS = 0.5; /* a prefill that takes longer goes on after the answer */

typedef struct warming {
    warmup warmup;
    bool waits; /* the client wants its answer only at the end */
} warming;

/* Of the whole body, so that it covers images, and cannot be guessed without a cache's salt. */
static bool hash_body(field body, warmup *w) {
    size_t size;
    const char *text = json_object_to_json_string_length(body.value, JSON_C_TO_STRING_PLAIN, &size);
    unsigned char digest[EVP_MAX_MD_SIZE];
    if (!text || !EVP_Digest(text, size, digest, NULL, EVP_sha256(), NULL)) return false;
    for (size_t i = 0; i < sizeof w->hash / 2; i++) snprintf(w->hash + 2 * i, 3, "%02x", digest[i]);
    return true;
}

static mach_status warm(exchange *x, field body) {
    if (engine_statistics(model_engine(x->model)).cache.memory.budget == 0)
        return FAIL(&x->error.cause, MACH_ERR_ARGUMENT, "this server was started without a prefix cache");
    warming *w = x->state = calloc(1, sizeof *w);
    if (!w || !hash_body(body, &w->warmup)) return FAIL_MEMORY(&x->error.cause);
    TRY(field_flag(field_member(body, "wait"), &w->waits));
    TRY(read_request(x, body, 0));
    TRY(openai_read_conversation(body, x->request));
    if (x->request->cache.off) return REFUSE(field_member(body, "cache_prompt"), "must not be false here");
    x->streamed = false;
    x->request->max_tokens = 0;
    return exchange_submit_chat(x, x->request, field_member(body, "messages"), NULL);
}

static void ignore_event(exchange *x, const mach_event *event) {
    (void)x, (void)event;
}

/* The last token is left for the request that wants its logits. */
static void write_warmup(buffer *out, const warmup *w) {
    static const char *const states[] = {[WARMUP_IDLE] = "idle",
                                         [WARMUP_QUEUED] = "queued",
                                         [WARMUP_RUNNING] = "running",
                                         [WARMUP_READY] = "ready",
                                         [WARMUP_ERROR] = "error"};
    int done = w->state == WARMUP_READY ? w->prompt_tokens : w->done_tokens;
    json_begin_object(out, NULL);
    json_write_string(out, "state", states[w->state]);
    json_write_string(out, "prefix_hash", *w->hash ? w->hash : NULL);
    json_write_int(out, "prompt_tokens", w->prompt_tokens);
    json_write_int(out, "cached_tokens", w->cached_tokens);
    json_write_int(out, "prefilled_tokens", MAX(w->prompt_tokens - 1 - w->cached_tokens, 0));
    json_write_int(out, "done_tokens", done);
    json_write_number(out, "progress", w->prompt_tokens ? (double)done / w->prompt_tokens : 0, 4);
    if (w->state == WARMUP_ERROR) json_write_string(out, "error", w->error.message);
    json_end_object(out);
}

/* If the table is full, the client waits as if it had asked to. */
static void answer_early(exchange *x) {
    warming *w = x->state;
    if (w->waits || platform_seconds() - x->start_time < PATIENCE_SECONDS) return;
    w->warmup.prompt_tokens = x->usage.prompt;
    warmup_observe(&w->warmup, x->replies[0], x->usage.cached);
    if (!warmups_add(x->service->warmups, &w->warmup, x->replies[0], &x->hold)) return;
    x->reply_count = 0;
    x->ended = true;
    write_warmup(&x->out, &w->warmup);
    buffer_puts(&x->out, "\n");
}

static void write_end(exchange *x) {
    warmup *w = &((warming *)x->state)->warmup;
    w->state = WARMUP_READY;
    w->prompt_tokens = x->usage.prompt;
    w->cached_tokens = x->usage.cached;
    warmups_add(x->service->warmups, w, NULL, NULL);
    write_warmup(&x->out, w);
}

static mach_status show_warmup(exchange *x, field body) {
    (void)body;
    const warmup found = warmups_find(x->service->warmups, x->path_parameter);
    write_warmup(&x->out, &found);
    return MACH_OK;
}

const endpoint warm_prefix_endpoint = {
    .begin = warm,
    .write_error = openai_write_error,
    .write_event = ignore_event,
    .while_waiting = answer_early,
    .write_end = write_end,
    .release = free,
};

const endpoint warmup_state_endpoint = {
    .begin = show_warmup, .write_error = openai_write_error, .needs_no_model = true};
