/* Two ways to carry a request, and one reader of the answer. */
#include "cli/client.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/platform.h"
#include "cli/interrupt.h"
#include "cli/loader.h"
#include "cli/registry.h"
#include "hub/curl_handle.h"
#include "server/endpoints.h"

enum {
    WATCH_MS = 50,
    SILENT_SERVER_SECONDS = 2, /* after which the user is told what the command waits for */
};

static const struct {
    const char *path;
    const endpoint *endpoint;
} routes[] = {
    [ASK_CAPABILITIES] = {"/v1/capabilities", &capabilities_endpoint},
    [ASK_TOKENIZE] = {"/tokenize", &tokenize_endpoint},
    [ASK_CHAT] = {"/v1/chat/completions", &chat_endpoint},
    [ASK_COMPLETION] = {"/v1/completions", &completions_endpoint},
};

struct client {
    const cli_options *options;
    loader loader;
    server_record server; /* that is asked; or its url is empty, and then ... */
    service service;      /* ... this is open */
};

/* ---- The answer: lines, each of JSON or of an event stream ---- */

typedef struct reader {
    client_listener *listener;
    void *context;
    buffer pending;
    mach_err fault;
} reader;

static mach_status read_error(json_object *error, mach_err *err) {
    const char *message = json_string(error, "message"), *code = json_string(error, "code"),
               *type = json_string(error, "type");
    mach_status status = code && !strcmp(code, "context_length_exceeded") ? MACH_ERR_CONTEXT
                         : code && !strcmp(code, DEVICE_LOST_CODE)        ? MACH_ERR_BUSY
                         : type && !strcmp(type, "invalid_request_error") ? MACH_ERR_ARGUMENT
                                                                          : MACH_ERR_DEVICE;
    return FAIL(err, status, "%s", message ? message : "the server failed");
}

static mach_status read_line(const reader *r, const char *line, size_t size, mach_err *err) {
    size_t prefix = bytes_start_with(line, size, "data: ") ? strlen("data: ") : 0;
    if (!size || bytes_start_with(line, size, "data: [DONE]")) return MACH_OK;
    json_object *reply = json_parse_object(line + prefix, size - prefix),
                *error = json_member(reply, "error");
    if (!reply) return FAIL(err, MACH_ERR_NETWORK, "the server's answer is not JSON");
    mach_status status = error ? read_error(error, err) : r->listener(r->context, reply, err);
    json_object_put(reply);
    return status;
}

static void reader_feed(reader *r, const char *bytes, size_t size) {
    buffer *in = &r->pending;
    size_t searched = in->size;
    buffer_append(in, bytes, size);
    if (in->failed) error_set(&r->fault, MACH_ERR_MEMORY, "out of memory");
    for (const char *end;
         r->fault.status == MACH_OK && (end = memchr(in->data + searched, '\n', in->size - searched));
         searched = 0) {
        mach_err err;
        if (read_line(r, in->data, (size_t)(end - in->data), &err) != MACH_OK) r->fault = err;
        buffer_consume(in, (size_t)(end + 1 - in->data));
    }
}

static bool reader_goes_on(reader *r) {
    if (r->fault.status == MACH_OK && interrupt_pending())
        error_set(&r->fault, MACH_ERR_CANCELLED, "interrupted");
    return r->fault.status == MACH_OK;
}

/* ---- In this process ---- */

static void ask_here(const client *c, client_route route, const buffer *body, reader *r) {
    exchange x = exchange_make(&c->service, routes[route].endpoint, false);
    buffer text = {0};
    if (body) buffer_append(&text, body->data, body->size);
    exchange_begin(&x, body ? &text : NULL);
    for (;; exchange_advance(&x, WATCH_MS / 1e3)) {
        reader_feed(r, x.out.data, x.out.size);
        buffer_truncate(&x.out, 0);
        if (x.ended || !reader_goes_on(r)) break;
    }
    exchange_close(&x);
}

/* ---- Over HTTP ---- */

static size_t on_bytes(char *bytes, size_t size, size_t count, void *context) {
    reader_feed(context, bytes, size * count);
    return size * count;
}

/* A server that is at work tells its capabilities at once. */
static CURLcode transfer(CURLM *multi, CURL *curl, client_route route, reader *r) {
    int running = 1, queued;
    double overdue = route == ASK_CAPABILITIES ? platform_seconds() + SILENT_SERVER_SECONDS : INFINITY;
    if (curl_multi_add_handle(multi, curl) != CURLM_OK) return CURLE_OUT_OF_MEMORY;
    while (curl_multi_perform(multi, &running) == CURLM_OK && running && reader_goes_on(r)) {
        curl_multi_wait(multi, NULL, 0, WATCH_MS, NULL);
        if (platform_seconds() < overdue) continue;
        log_info(
            "waiting for it; if it is not loading the model but suspended, resume it or use 'mach stop'");
        overdue = INFINITY;
    }
    const CURLMsg *outcome = curl_multi_info_read(multi, &queued);
    CURLcode code = outcome ? outcome->data.result : CURLE_ABORTED_BY_CALLBACK;
    curl_multi_remove_handle(multi, curl);
    return code;
}

/* False if the server has gone. */
static bool ask_server(const client *c, client_route route, const buffer *body, reader *r) {
    if (!registry_is_alive(&c->server)) return false;
    char url[sizeof c->server.url + 32];
    snprintf(url, sizeof url, "%s%s", c->server.url, routes[route].path);
    CURL *curl = curl_handle_open();
    CURLM *multi = curl ? curl_multi_init() : NULL;
    CURLcode code = CURLE_OUT_OF_MEMORY;
    if (multi) {
        curl_easy_setopt(curl, CURLOPT_URL, url);
        curl_easy_setopt(curl, CURLOPT_PROXY, "");
        curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_bytes);
        curl_easy_setopt(curl, CURLOPT_WRITEDATA, r);
        if (c->options->api_key) curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, c->options->api_key);
        if (body) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, body->data);
        code = transfer(multi, curl, route, r);
    }
    if (code == CURLE_OK && r->pending.size) code = CURLE_WEIRD_SERVER_REPLY;
    if (code != CURLE_OK && code != CURLE_COULDNT_CONNECT && r->fault.status == MACH_OK)
        error_set(&r->fault, MACH_ERR_NETWORK, "lost the server at %s: %s", c->server.url,
                  curl_easy_strerror(code));
    if (r->fault.status == MACH_ERR_DEVICE)
        r->fault.status = MACH_ERR_NETWORK; /* it is the server's device */
    if (r->fault.status == MACH_ERR_BUSY) log_warning("the server gives up its GPU for the next device");
    curl_multi_cleanup(multi);
    curl_easy_cleanup(curl);
    return code != CURLE_COULDNT_CONNECT;
}

/* ---- Choosing between them ---- */

static mach_status load_here(client *c, mach_err *err) {
    mach_model *model;
    *c->server.url = '\0';
    TRY(loader_load(&c->loader, &model, err));
    const service_options wanted = {.model_id = c->options->model,
                                    .defaults = MODEL_DEFAULTS,
                                    .any_device = options_allow_any_device(c->options)};
    return service_open(&c->service, model, &wanted, err);
}

/* Not before the next request, since there may be none. */
static mach_status fail_over_if_due(client *c, mach_err *err) {
    mach_err cause;
    residency *r = c->service.residency;
    if (residency_health(r, &cause) == MACH_OK || !residency_is_failing_over(r)) return MACH_OK;
    loader_give_up_device(&c->loader, &cause);
    return loader_fail_over(&c->loader, &c->service, &(mach_model *){0}, err);
}

mach_status client_ask(client *c, client_route route, const buffer *body, client_listener *listener,
                       void *context, mach_err *err) {
    if (body && body->failed) return FAIL_MEMORY(err);
    reader r = {.listener = listener, .context = context};
    if (*c->server.url && !ask_server(c, route, body, &r)) {
        log_info("the server has stopped, so the model is loaded here");
        if (load_here(c, err) != MACH_OK) return err->status = MACH_ERR_DEVICE; /* which ends a chat */
    }
    if (!*c->server.url) {
        if (fail_over_if_due(c, err) != MACH_OK) return err->status = MACH_ERR_DEVICE;
        ask_here(c, route, body, &r);
    }
    if (r.fault.status == MACH_ERR_BUSY && !options_allow_any_device(c->options))
        r.fault.status = MACH_ERR_DEVICE; /* the server is leaving the device that the user named */
    buffer_free(&r.pending);
    return r.fault.status == MACH_OK ? MACH_OK : FAIL(err, r.fault.status, "%s", r.fault.message);
}

/* The files, and the flags that could change the answer, must agree with the server's. */
static bool suits(const server_record *s, const client *c) {
    const cli_options *o = c->options;
    return strcmp(s->directory.text, c->loader.directory.text) == 0 &&
           (s->state != SERVER_READY || s->stamp == checkpoint_stamp(s->directory.text)) &&
           !o->chat_template && (options_allow_any_device(o) || strcmp(o->device, s->device) == 0) &&
           (!o->context || o->context == s->context) &&
           (!o->images.count ||
            (o->max_image_tokens == DEFAULT_IMAGE_TOKENS && !o->no_images && !s->no_images));
}

static mach_status ignore_reply(void *context, json_object *reply, mach_err *err) {
    (void)context, (void)reply, (void)err;
    return MACH_OK;
}

static mach_status join(client *c, const server_record *s, mach_err *err) {
    c->server = *s;
    log_info("using the server at %s", c->server.url);
    mach_status status = client_ask(c, ASK_CAPABILITIES, NULL, ignore_reply, NULL, err);
    if (status == MACH_OK || !*c->server.url) return status;
    log_warning("going on without it (if it has a key, set MACH_API_KEY): %s", err->message);
    return load_here(c, err);
}

static mach_status connect_or_load(client *c, mach_err *err) {
    TRY(loader_open(&c->loader, c->options, err));
    server_record *servers;
    size_t count, i = 0;
    if (registry_list(&servers, &count, NULL) != MACH_OK) count = 0;
    while (i < count && !suits(&servers[i], c)) i++;
    mach_status status = i < count ? join(c, &servers[i], err) : load_here(c, err);
    free(servers);
    return status;
}

mach_status client_open(const cli_options *options, client **out, mach_err *err) {
    client *c = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    c->options = options;
    mach_status status = connect_or_load(c, err);
    if (status == MACH_OK)
        *out = c;
    else
        client_close(c);
    return status;
}

void client_close(client *c) {
    if (!c) return;
    service_close(&c->service);
    loader_close(&c->loader);
    free(c);
}
