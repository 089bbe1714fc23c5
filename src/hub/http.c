/* GET requests to the hub, with redirects, retries and resumption. */
#include "hub/http.h"

#include <ctype.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

#include "base/file.h"
#include "base/log.h"
#include "base/number.h"
#include "base/platform.h"
#include "hub/curl_handle.h"
#include "hub/environment.h"

enum { MAX_REDIRECTS = 10, MAX_RETRIES = 4, MAX_PAGE_SIZE = 32 << 20 };
enum { MAX_RETRY_AFTER = 300 }; /* seconds; the hub counts requests in windows of that length */
static const double FIRST_BACKOFF_SECONDS = 0.25;

typedef struct origin {
    char text[300]; /* "https://host:443"; empty for anything but HTTP */
} origin;

struct http_client {
    CURL *curl;
    const char *subject; /* the repository that errors name */
    buffer endpoint;
    origin origin;
    struct curl_slist *authorization; /* NULL without a token */
    bool reached;                     /* the hub has answered once, so a timeout is worth a retry */
    char detail[CURL_ERROR_SIZE];
};

/* One resource, over all its attempts. A page goes to `body`, a file to `sink`. */
typedef struct transfer {
    http_client *client;
    buffer *body;
    http_sink *sink;
    void *context;
    uint64_t delivered; /* bytes of the file that the sink has, or had before */
    uint64_t size;      /* of the file */
    int timeout;        /* seconds without a byte */

    struct response {
        long code;
        bool started;      /* its body has begun */
        bool body_dropped; /* we cut off a long body that was not the resource */
        bool transient;    /* its failure is worth a retry */
        uint64_t position; /* in the file, of the body's next byte */
        double last_byte_time;
        int retry_after;
        int limit_resets;  /* seconds until its RateLimit allows more */
        char reason[64];   /* the hub's X-Error-Code */
        char message[160]; /* and its X-Error-Message, as far as that is printable ASCII */
        path next_page;
    } response;
    mach_err fault; /* why a callback stopped the transfer */
} transfer;

static origin origin_of(const char *url) {
    origin out = {""};
    char *scheme = NULL, *host = NULL, *port = NULL;
    CURLU *parts = curl_url();
    if (parts && !curl_url_set(parts, CURLUPART_URL, url, 0) &&
        !curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) &&
        !curl_url_get(parts, CURLUPART_HOST, &host, 0) &&
        !curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) &&
        (!strcmp(scheme, "http") || !strcmp(scheme, "https")) && strlen(host) < 256)
        snprintf(out.text, sizeof out.text, "%s://%s:%s", scheme, host, port);
    curl_free(port);
    curl_free(host);
    curl_free(scheme);
    curl_url_cleanup(parts);
    return out;
}

static bool origin_is_secure(const origin *o) {
    return strncmp(o->text, "https:", 6) == 0;
}

/* A Link header is a list of `<address>; rel="name"`. */
static void read_next_page(const char *value, path *out) {
    for (const char *open, *close; (open = strchr(value, '<')) && (close = strchr(open, '>'));
         value = close) {
        const char *relation = strstr(close, "rel=");
        if (relation && (!strncmp(relation, "rel=\"next\"", 10) || !strncmp(relation, "rel=next", 8)))
            path_format(out, NULL, "%.*s", (int)(close - open - 1), open + 1);
    }
}

static int read_seconds(const char *text) {
    long seconds = strtol(text, NULL, 10);
    return (int)MAX(0, MIN(seconds, INT_MAX));
}

static size_t on_header(char *bytes, size_t one, size_t size, void *context) {
    struct response *r = &((transfer *)context)->response;
    char line[sizeof(path)];
    snprintf(line, sizeof line, "%.*s", (int)MIN(size, sizeof line), bytes);
    if (!strncasecmp(line, "link:", 5)) read_next_page(line, &r->next_page);
    if (!strncasecmp(line, "x-error-code:", 13)) sscanf(line + 13, " %63[A-Za-z]", r->reason);
    if (!strncasecmp(line, "x-error-message:", 16)) sscanf(line + 16, " %159[ -~]", r->message);
    if (!strncasecmp(line, "retry-after:", 12)) r->retry_after = read_seconds(line + 12);
    const char *reset = strncasecmp(line, "ratelimit:", 10) ? NULL : strstr(line, "t="); /* "api";r=0;t=55 */
    if (reset) r->limit_resets = read_seconds(reset + 2);
    r->last_byte_time = platform_seconds();
    return one * size;
}

static mach_status size_error(const transfer *t, mach_err *err) {
    return FAIL(err, MACH_ERR_FORMAT,
                "the hub did not send the %" PRIu64 " bytes that it lists; check any proxy or mirror",
                t->size);
}

static mach_status deliver(transfer *t, const char *bytes, size_t size, mach_err *err) {
    if (t->body) {
        if (t->body->size + size > MAX_PAGE_SIZE)
            return FAIL(err, MACH_ERR_NETWORK, "the hub's answer is over %d MiB; check HF_ENDPOINT",
                        MAX_PAGE_SIZE >> 20);
        buffer_append(t->body, bytes, size);
        return t->body->failed ? FAIL_MEMORY(err) : MACH_OK;
    }
    /* A server that ignores Range starts again from the top. */
    size_t repeated = MIN(t->delivered - t->response.position, size);
    t->response.position += size;
    if (t->response.position > t->size) return size_error(t, err);
    t->delivered += size - repeated;
    return t->sink(t->context, bytes + repeated, size - repeated, err);
}

static size_t on_body(char *bytes, size_t one, size_t size, void *context) {
    transfer *t = context;
    struct response *r = &t->response;
    if (!r->started) {
        curl_easy_getinfo(t->client->curl, CURLINFO_RESPONSE_CODE, &r->code);
        r->position = r->code == 206 ? t->delivered : 0;
        r->started = true;
    }
    if (r->code == 200 || r->code == 206) {
        if (deliver(t, bytes, size, &t->fault) != MACH_OK) return 0;
    } else if ((r->position += size) > 1 << 16) { /* a short body is read out, which keeps the connection */
        r->body_dropped = true;
        return 0;
    }
    r->last_byte_time = platform_seconds();
    return one * size;
}

static int on_tick(void *context, curl_off_t expected, curl_off_t received, curl_off_t to_send,
                   curl_off_t sent) {
    (void)expected, (void)received, (void)to_send, (void)sent;
    const transfer *t = context;
    return platform_seconds() - t->response.last_byte_time > t->timeout;
}

static mach_status connection_error(transfer *t, CURLcode code, const origin *server, mach_err *err) {
    http_client *c = t->client;
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE)
        return FAIL(err, MACH_ERR_NETWORK,
                    "cannot trust %s: %s; point SSL_CERT_FILE at its authority's certificate", server->text,
                    c->detail);
    t->response.transient = c->reached || code == CURLE_GOT_NOTHING || code == CURLE_RECV_ERROR;
    if (code == CURLE_ABORTED_BY_CALLBACK)
        return FAIL(err, MACH_ERR_NETWORK, "%s was silent for %d s; check the network, or raise %s",
                    server->text, t->timeout, t->body ? "HF_HUB_ETAG_TIMEOUT" : "HF_HUB_DOWNLOAD_TIMEOUT");
    return FAIL(err, MACH_ERR_NETWORK,
                "the connection to %s failed: %s; check the network and any proxy, then try again",
                server->text, *c->detail ? c->detail : curl_easy_strerror(code));
}

static mach_status explain_response(transfer *t, const origin *server, mach_err *err) {
    struct response *r = &t->response;
    const char *subject = t->client->subject;
    bool denied = r->code == 401 || r->code == 403;
    if (r->code == 416 && !t->body) return size_error(t, err);
    if (strcmp(r->reason, "GatedRepo") == 0)
        return FAIL(err, MACH_ERR_NOT_FOUND, "%s is gated; accept its terms on its page, and set HF_TOKEN",
                    subject);
    if (strcmp(r->reason, "RevisionNotFound") == 0)
        return FAIL(err, MACH_ERR_NOT_FOUND, "the hub has no such branch, tag or commit of %s", subject);
    if (r->code == 401 && t->client->authorization &&
        (strcasestr(r->message, "expired") || strcasestr(r->message, "Invalid credentials")))
        return FAIL(
            err, MACH_ERR_NETWORK,
            "the hub's token has expired or is not valid; make a new one, and set HF_TOKEN or log in again");
    if (t->body && (denied || r->code == 404))
        return FAIL(err, MACH_ERR_NOT_FOUND,
                    "%s is no folder, and the hub does not offer it (HTTP %ld); check the name, and if it is "
                    "private %s",
                    subject, r->code, t->client->authorization ? "check HF_TOKEN" : "set HF_TOKEN");
    if (r->code == 429) r->retry_after = MAX(r->retry_after, r->limit_resets);
    r->transient = r->code == 408 || r->code == 429 || r->code >= 500;
    return FAIL(err, MACH_ERR_NETWORK, "%s answered HTTP %ld; %s", server->text, r->code,
                denied           ? "check HF_TOKEN"
                : r->code == 429 ? "it limits the rate of requests, so set HF_TOKEN or try again later"
                                 : "try again later");
}

static mach_status response_error(transfer *t, const origin *server, mach_err *err) {
    const struct response *r = &t->response;
    mach_err why;
    mach_status status = explain_response(t, server, &why);
    char wait[48] = "";
    if (r->retry_after > MAX_RETRY_AFTER) snprintf(wait, sizeof wait, ", in %d s", r->retry_after);
    if (!*r->message) return FAIL(err, status, "%s%s", why.message, wait);
    return FAIL(err, status, "%s%s (the hub says: %s)", why.message, wait, r->message);
}

/* One request. Only the hub's own origin sees the token, and a secure hub leads only to secure servers. */
static mach_status request(transfer *t, const char *url, mach_err *err) {
    http_client *c = t->client;
    struct response *r = &t->response;
    *r = (struct response){.last_byte_time = platform_seconds()};
    origin server = origin_of(url);
    if (!*server.text || (origin_is_secure(&c->origin) && !origin_is_secure(&server)))
        return FAIL(err, MACH_ERR_NETWORK, "the hub points to an unsafe address, %.60s; check HF_ENDPOINT",
                    url);

    char range[32];
    snprintf(range, sizeof range, "%" PRIu64 "-", t->delivered);
    /* Of the proxy variables, this is the one that libcurl does not read by itself. */
    bool upper_case = !origin_is_secure(&server) && !environment_text("http_proxy");
    curl_easy_setopt(c->curl, CURLOPT_PROXY, upper_case ? environment_text("HTTP_PROXY") : NULL);
    curl_easy_setopt(c->curl, CURLOPT_URL, url);
    curl_easy_setopt(c->curl, CURLOPT_HTTPHEADER,
                     strcasecmp(server.text, c->origin.text) ? NULL : c->authorization);
    curl_easy_setopt(c->curl, CURLOPT_RANGE, t->delivered > 0 ? range : NULL);
    curl_easy_setopt(c->curl, CURLOPT_CONNECTTIMEOUT, (long)t->timeout + 2); /* on_tick comes first */
    curl_easy_setopt(c->curl, CURLOPT_HEADERDATA, t);
    curl_easy_setopt(c->curl, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(c->curl, CURLOPT_XFERINFODATA, t);
    if (t->body) buffer_truncate(t->body, 0);

    CURLcode code = curl_easy_perform(c->curl);
    curl_easy_getinfo(c->curl, CURLINFO_RESPONSE_CODE, &r->code);
    c->reached |= r->code != 0;
    if (t->fault.status != MACH_OK) return FAIL(err, t->fault.status, "%s", t->fault.message);
    if (r->code >= 400) return response_error(t, &server, err);
    if (code != CURLE_OK && !r->body_dropped) return connection_error(t, code, &server, err);
    if (r->code >= 300) return MACH_OK;
    if (r->code != 200 && r->code != 206) return response_error(t, &server, err);
    return t->delivered < t->size ? connection_error(t, CURLE_PARTIAL_FILE, &server, err) : MACH_OK;
}

/* Redirects are followed here and not by libcurl, whose rules for credentials vary with its version. */
static mach_status attempt(transfer *t, const char *url, mach_err *err) {
    buffer target = {0};
    mach_status status = request(t, url, err);
    for (int hops = 0; status == MACH_OK && t->response.code >= 300; hops++) {
        const char *location = NULL;
        curl_easy_getinfo(t->client->curl, CURLINFO_REDIRECT_URL, &location);
        buffer_truncate(&target, 0);
        buffer_puts(&target, location ? location : "");
        if (!location || hops == MAX_REDIRECTS)
            status = FAIL(err, MACH_ERR_NETWORK,
                          "the hub's redirects lead nowhere; check HF_ENDPOINT and any proxy");
        else
            status = target.failed ? FAIL_MEMORY(err) : request(t, target.data, err);
    }
    buffer_free(&target);
    return status;
}

/* Every attempt starts at the hub, because the signed address that it redirects to expires. Only attempts
 * that gain nothing count against the limit. */
static mach_status get_with_retries(transfer *t, const char *url, mach_err *err) {
    for (int failures = 0;;) {
        uint64_t before = t->delivered;
        mach_status status = attempt(t, url, err);
        const struct response *r = &t->response;
        if (status == MACH_OK || !r->transient || r->retry_after > MAX_RETRY_AFTER) return status;
        if (t->delivered > before) {
            if (t->delivered == t->size) return MACH_OK;
            failures = 0;
            continue;
        }
        if (failures == MAX_RETRIES) return status;
        if (r->retry_after > 1) log_info("the hub asks for a pause of %d s", r->retry_after);
        double backoff = MAX(FIRST_BACKOFF_SECONDS * (1 << failures), r->retry_after);
        nanosleep(&(struct timespec){(time_t)backoff, (long)((backoff - (int)backoff) * 1e9)}, NULL);
        failures++;
    }
}

mach_status http_get_page(http_client *c, buffer *url, buffer *body, mach_err *err) {
    if (url->failed) return FAIL_MEMORY(err);
    transfer t = {.client = c, .body = body, .timeout = environment_seconds("HF_HUB_ETAG_TIMEOUT", 10)};
    TRY(get_with_retries(&t, url->data, err));
    const char *next = t.response.next_page.text;
    buffer_truncate(url, 0);
    buffer_printf(url, "%s%s", *next == '/' ? c->origin.text : "", next);
    return url->failed ? FAIL_MEMORY(err) : MACH_OK;
}

mach_status http_get_file(http_client *c, const char *url, uint64_t offset, uint64_t size, http_sink *sink,
                          void *context, mach_err *err) {
    transfer t = {.client = c,
                  .sink = sink,
                  .context = context,
                  .delivered = offset,
                  .size = size,
                  .timeout = environment_seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30)};
    return offset < size ? get_with_retries(&t, url, err) : MACH_OK;
}

void http_url(const http_client *c, buffer *url, const char *route, ...) {
    char text[sizeof(path)];
    va_list args;
    va_start(args, route);
    vsnprintf(text, sizeof text, route, args);
    va_end(args);
    buffer_truncate(url, 0);
    buffer_append(url, c->endpoint.data, c->endpoint.size);
    for (const unsigned char *at = (unsigned char *)text; *at; at++)
        buffer_printf(url, (*at < 0x80 && isalnum(*at)) || strchr("-._~/?=", *at) ? "%c" : "%%%02X", *at);
}

static mach_status read_endpoint(http_client *c, mach_err *err) {
    const char *endpoint = environment_text("HF_ENDPOINT");
    if (!endpoint) endpoint = "https://huggingface.co";
    size_t size = strlen(endpoint);
    while (size > 0 && endpoint[size - 1] == '/') size--;
    buffer_append(&c->endpoint, endpoint, size);
    if (c->endpoint.failed) return FAIL_MEMORY(err);
    c->origin = origin_of(c->endpoint.data);
    if (*c->origin.text) return MACH_OK;
    return FAIL(err, MACH_ERR_ARGUMENT, "HF_ENDPOINT is no web address; write it as https://host");
}

static mach_status read_token(http_client *c, mach_err *err) {
    buffer header = {0};
    buffer_puts(&header, "Authorization: Bearer ");
    size_t bare = header.size;
    mach_status status = environment_token(&header, err);
    if (status == MACH_OK && header.size > bare && !(c->authorization = curl_slist_append(NULL, header.data)))
        status = FAIL_MEMORY(err);
    buffer_free(&header);
    return status;
}

static void configure(http_client *c) {
    curl_easy_setopt(c->curl, CURLOPT_BUFFERSIZE, 512L << 10);
    curl_easy_setopt(c->curl, CURLOPT_ERRORBUFFER, c->detail);
    curl_easy_setopt(c->curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(c->curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(c->curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(c->curl, CURLOPT_NOPROGRESS, 0L);
}

mach_status http_open(const char *subject, http_client **out, mach_err *err) {
    *out = NULL;
    const char *offline = environment_offline();
    if (offline)
        return FAIL(err, MACH_ERR_NETWORK, "cannot download %s while %s is set; unset it", subject, offline);

    http_client *c = calloc(1, sizeof *c);
    if (!c) return FAIL_MEMORY(err);
    c->subject = subject;
    mach_status status = (c->curl = curl_handle_open()) ? read_endpoint(c, err) : FAIL_MEMORY(err);
    if (status == MACH_OK) status = read_token(c, err);
    if (status != MACH_OK) {
        http_close(c);
        return status;
    }
    configure(c);
    *out = c;
    return MACH_OK;
}

void http_close(http_client *c) {
    if (!c) return;
    curl_easy_cleanup(c->curl);
    curl_slist_free_all(c->authorization);
    buffer_free(&c->endpoint);
    free(c);
}
