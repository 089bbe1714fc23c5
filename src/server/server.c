/* HTTP on libmicrohttpd: routes, bodies, headers, and carrying an exchange's bytes to its client. */
#include "server/server.h"

#include <microhttpd.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/log.h"
#include "base/platform.h"
#include "server/endpoints.h"
#include "server/socket.h"

enum {
    MAX_CONNECTIONS = 512,
    IDLE_SECONDS = 300,
    CONNECTION_BYTES = 128 << 10, /* for a request's headers, and then for buffering */
    STACK_BYTES = 8 << 20,        /* templates and JSON recurse, and some systems' threads get 128 KiB */
    STREAM_BLOCK = 16 << 10,
};

static const double WATCH_SECONDS = 0.05; /* how soon a waiting request notices a hang-up, or the end */
static const double FAREWELL_SECONDS = 1; /* how long a stopping server lets its last errors be sent */

struct server {
    server_options options;
    listener listener;
    service service;
    struct MHD_Daemon *daemon; /* once started, it owns the socket */
    atomic_bool stopping;
    atomic_int calls;
};

typedef struct route {
    const char *method, *path; /* a path that ends in a slash takes an operand */
    const endpoint *endpoint;
    bool keyless;
    bool polled; /* so only its failures are logged */
} route;

static const route routes[] = {
    {"POST", "/v1/chat/completions", .endpoint = &chat_endpoint},
    {"POST", "/v1/completions", .endpoint = &completions_endpoint},
    {"POST", "/v1/responses", .endpoint = &responses_endpoint},
    {"POST", "/v1/messages", .endpoint = &messages_endpoint},
    {"POST", "/v1/messages/count_tokens", .endpoint = &count_tokens_endpoint},
    {"GET", "/v1/models", .endpoint = &models_endpoint},
    {"GET", "/v1/models/", .endpoint = &model_endpoint},
    {"GET", "/v1/capabilities", .endpoint = &capabilities_endpoint},
    {"GET", "/v1/stats", .endpoint = &stats_endpoint, .polled = true},
    {"GET", "/v1/cache/stats", .endpoint = &cache_stats_endpoint, .polled = true},
    {"POST", "/v1/cache/warm_prefix", .endpoint = &warm_prefix_endpoint},
    {"GET", "/metrics", .endpoint = &metrics_endpoint, .polled = true},
    {"GET", "/health", .endpoint = &health_endpoint, .keyless = true, .polled = true},
};

/* One request on a connection. */
typedef struct call {
    server *server;
    struct MHD_Connection *connection;
    int socket;
    char title[160];    /* its method and path, for the log */
    const route *route; /* or NULL */
    const char *origin; /* that of a web page that may read the reply, or NULL */
    bool preflight;
    bool unread; /* it was refused before its body was read */
    buffer body;
    exchange exchange;
    unsigned status; /* 0 until the headers are queued */
    size_t sent;     /* of the exchange's `out` */
} call;

static const char *header(const call *c, const char *name) {
    return MHD_lookup_connection_value(c->connection, MHD_HEADER_KIND, name);
}

static const route *route_find(const char *path) {
    for (const route *r = routes; r < routes + COUNT_OF(routes); r++) {
        size_t size = strlen(r->path);
        if (strncmp(path, r->path, size) == 0 && (!path[size] || r->path[size - 1] == '/')) return r;
    }
    return NULL;
}

/* A path that is no route still gets its refusal in the form that its client reads. */
static const endpoint *endpoint_of(const route *r, const char *path) {
    static const char anthropic[] = "/v1/messages";
    if (r) return r->endpoint;
    return strncmp(path, anthropic, sizeof anthropic - 1) == 0 ? &messages_endpoint : &chat_endpoint;
}

static mach_status check_route(const route *r, const char *method, const char *path, api_error *e) {
    if (!r)
        return FAIL(&e->cause, MACH_ERR_NOT_FOUND,
                    "there is no route %s; this server has /v1/chat/completions, /v1/completions, "
                    "/v1/responses, /v1/messages, /v1/models, /v1/capabilities and /health",
                    path);
    if (strcmp(strcmp(method, "HEAD") ? method : "GET", r->method) == 0) return MACH_OK;
    e->http_status = 405;
    return FAIL(&e->cause, MACH_ERR_ARGUMENT, "%s takes %s, not %s", r->path, r->method, method);
}

static mach_status check_size(unsigned long long size, api_error *e) {
    if (size <= MAX_BODY_BYTES) return MACH_OK;
    e->http_status = 413;
    return FAIL(&e->cause, MACH_ERR_ARGUMENT, "the request body may have at most %d MiB; send less",
                MAX_BODY_BYTES >> 20);
}

/* Everything that the headers alone decide. A browser sends no key with a preflight. */
static mach_status call_admit(call *c, const char *method, const char *path) {
    const server_options *o = &c->server->options;
    api_error *e = &c->exchange.error;
    const char *host = header(c, "Host"), *origin = header(c, "Origin"), *size = header(c, "Content-Length");
    TRY(guard_check_host(&o->guard, o->host, host, e));
    TRY(guard_check_origin(&o->guard, host, origin, e));
    c->origin = origin;
    c->preflight = c->route && strcmp(method, "OPTIONS") == 0;
    if (!c->preflight) {
        if (!c->route || !c->route->keyless)
            TRY(guard_check_key(&o->guard, header(c, "Authorization"), header(c, "X-Api-Key"), e));
        TRY(check_route(c->route, method, path, e));
    }
    return check_size(size ? strtoull(size, NULL, 10) : 0, e);
}

/* Moves the exchange on by one event. False if the client has gone. */
static bool call_advance(call *c) {
    exchange *x = &c->exchange;
    if (socket_hung_up(c->socket)) return false;
    if (c->server->stopping) {
        error_set(&x->error.cause, MACH_ERR_CANCELLED, "the server is stopping; try again once it is back");
        exchange_fail(x);
    } else {
        exchange_advance(x, WATCH_SECONDS);
    }
    return true;
}

/* Blocks its connection's thread until there is something to send. */
static ssize_t read_stream(void *context, uint64_t position, char *bytes, size_t room) {
    (void)position;
    call *c = context;
    buffer *out = &c->exchange.out;
    if (c->sent == out->size) {
        buffer_truncate(out, 0);
        c->sent = 0;
    }
    while (!out->size) {
        if (c->exchange.ended) return MHD_CONTENT_READER_END_OF_STREAM;
        if (!call_advance(c)) return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    size_t size = MIN(room, out->size - c->sent);
    memcpy(bytes, out->data + c->sent, size);
    c->sent += size;
    return (ssize_t)size;
}

static void add_headers(const call *c, struct MHD_Response *r) {
    bool streamed = c->exchange.streamed, wrong_method = c->status == 405;
    const char *methods = c->route ? c->route->method : NULL;
    const char *type = streamed ? "text/event-stream" : c->status == 200 ? c->exchange.content_type : NULL;
    const char *const headers[][2] = {
        {"Content-Type", type ? type : "application/json"},
        {"Cache-Control", "no-store"},
        {"X-Content-Type-Options", "nosniff"},
        {"X-Accel-Buffering", streamed ? "no" : NULL}, /* or nginx would hold events back */
        {"Allow", wrong_method || c->preflight ? methods : NULL},
        {"WWW-Authenticate", c->status == 401 ? "Bearer" : NULL},
        {"Retry-After", c->status == 429 || c->status == 503 ? "1" : NULL},
        {"Vary", "Origin"},
        {"Access-Control-Allow-Origin", c->origin},
        {"Access-Control-Allow-Methods", c->preflight ? methods : NULL},
        {"Access-Control-Allow-Headers", c->preflight ? header(c, "Access-Control-Request-Headers") : NULL},
        {"Access-Control-Max-Age", c->preflight ? "600" : NULL},
    };
    for (size_t i = 0; i < COUNT_OF(headers); i++)
        if (headers[i][1]) MHD_add_response_header(r, headers[i][0], headers[i][1]);
}

static enum MHD_Result call_respond(call *c) {
    exchange *x = &c->exchange;
    struct MHD_Response *r =
        x->streamed ? MHD_create_response_from_callback(MHD_SIZE_UNKNOWN, STREAM_BLOCK, read_stream, c, NULL)
                    : MHD_create_response_from_buffer(x->out.size, x->out.data, MHD_RESPMEM_PERSISTENT);
    if (!r) return MHD_NO;
    c->status = c->preflight ? 204 : 200;
    if (!x->streamed && x->error.cause.status != MACH_OK) c->status = api_error_status(&x->error);
    add_headers(c, r);
    enum MHD_Result result = MHD_queue_response(c->connection, c->status, r);
    MHD_destroy_response(r);
    return result;
}

static enum MHD_Result call_open(server *s, struct MHD_Connection *connection, const char *method,
                                 const char *path, void **state) {
    const union MHD_ConnectionInfo *info =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD);
    call *c = info ? malloc(sizeof *c) : NULL;
    if (!c) return MHD_NO;
    const route *r = route_find(path);
    *c = (call){
        .server = s,
        .connection = connection,
        .socket = info->connect_fd,
        .route = r,
        .exchange = {.service = &s->service, .endpoint = endpoint_of(r, path)},
    };
    snprintf(c->title, sizeof c->title, "%.16s %.128s", method, path);
    for (char *byte = c->title; *byte; byte++)
        if (*byte & 0x80) *byte = '?'; /* the log stays valid text */
    const char *overflow = header(c, "X-Mach-Overflow");
    c->exchange.overflow_as_usage = overflow && strcmp(overflow, "usage") == 0;
    *state = c;
    s->calls++;
    if (call_admit(c, method, path) == MACH_OK) return MHD_YES;
    c->unread = header(c, "Content-Length") || header(c, "Transfer-Encoding");
    exchange_fail(&c->exchange);
    return call_respond(c);
}

/* No reply can be queued during an upload, so the rest of one that grows too long is read and dropped. */
static void call_receive(call *c, const char *bytes, size_t size) {
    if (c->exchange.ended) return;
    if (check_size(c->body.size + size, &c->exchange.error) == MACH_OK)
        buffer_append(&c->body, bytes, size);
    else
        exchange_fail(&c->exchange);
}

static enum MHD_Result call_answer(call *c, const char *path) {
    exchange *x = &c->exchange;
    if (x->ended || c->preflight) return call_respond(c);
    x->operand = path + strlen(c->route->path);
    exchange_begin(x, strcmp(c->route->method, "POST") == 0 ? &c->body : NULL);
    buffer_free(&c->body);
    while (!x->streamed && !x->ended)
        if (!call_advance(c)) return MHD_NO;
    return call_respond(c);
}

/* Called once for the headers, once for each piece of the body, and once more when that is complete. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_size, void **state) {
    (void)version;
    call *c = *state;
    if (!c) return call_open(context, connection, method, path, state);
    if (!*upload_size) return call_answer(c, path);
    call_receive(c, upload, *upload_size);
    *upload_size = 0;
    return MHD_YES;
}

static void on_completed(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode reason) {
    (void)connection;
    server *s = context;
    call *c = *state;
    if (!c) return;
    buffer line = {0};
    buffer_puts(&line, c->title);
    if (c->status) buffer_printf(&line, " %u", c->status);
    if (reason != MHD_REQUEST_TERMINATED_COMPLETED_OK) buffer_puts(&line, " cancelled");
    exchange_summarize(&c->exchange, &line);
    exchange_close(&c->exchange);
    bool routine = c->route && c->route->polled && (c->status == 200 || c->status == 204);
    if (!line.failed && !routine) log_info("%s", line.data);
    buffer_free(&line);

    s->calls--;
    if (c->unread) socket_drain(c->socket);
    buffer_free(&c->body);
    free(c);
    *state = NULL;
}

mach_status server_open(const server_options *options, server **out, mach_error *err) {
    TRY(guard_validate(&options->guard, err));
    server *s = calloc(1, sizeof *s);
    if (!s) return FAIL_MEMORY(err);
    s->options = *options;
    mach_status status = socket_listen(options->host, options->port, &s->listener, err);
    if (status != MACH_OK) {
        free(s);
        return status;
    }
    if (!s->listener.loopback && !options->guard.api_key)
        log_warning("anyone who can reach %s can use the model; set --api-key", s->listener.url);
    *out = s;
    return MACH_OK;
}

mach_status server_start(server *s, mach_model *model, const char *model_id, mach_error *err) {
    s->service = (service){model, model_id, !s->options.no_tool_grammar, s->options.remote_images,
                           (long long)time(NULL)};
    struct MHD_OptionItem options[] = {
        {MHD_OPTION_LISTEN_SOCKET, s->listener.socket, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS, NULL},
        {MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, CONNECTION_BYTES, NULL},
        {MHD_OPTION_THREAD_STACK_SIZE, STACK_BYTES, NULL},
        {MHD_OPTION_NOTIFY_COMPLETED, (intptr_t)on_completed, s},
        {MHD_OPTION_END, 0, NULL},
    };
    s->daemon = MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC,
                                 0, NULL, NULL, on_request, s, MHD_OPTION_ARRAY, options, MHD_OPTION_END);
    if (s->daemon) return MACH_OK;
    return FAIL(err, MACH_ERR_NETWORK,
                "cannot start the HTTP server; check the limits on threads and open files");
}

const char *server_url(const server *s) {
    return s->listener.url;
}

int server_port(const server *s) {
    return s->listener.port;
}

void server_close(server *s) {
    if (!s) return;
    s->stopping = true;
    double deadline = platform_seconds() + FAREWELL_SECONDS;
    while (s->calls && platform_seconds() < deadline) nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    if (s->daemon)
        MHD_stop_daemon(s->daemon);
    else
        close(s->listener.socket);
    free(s);
}
