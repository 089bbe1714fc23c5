/* mach serve: answers HTTP requests until a signal comes or the last device is lost. */
#include "cli/serve.h"

#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/log.h"
#include "base/platform.h"
#include "base/progress.h"
#include "cli/command.h"
#include "cli/interrupt.h"
#include "cli/loader.h"
#include "cli/published.h"
#include "cli/registry.h"
#include "server/prompt_log.h"
#include "server/server.h"
#include "server/socket.h"
#include "text/json_writer.h"

enum { WATCH_MS = 100 };

typedef struct serving {
    cli_options options;
    const serve_owner *owner; /* or NULL */
    path disk_cache;
    loader loader;
    server *server;
    service service;
    server_record record;
    registration registration;
    uint64_t requests_seen; /* when the heap was last trimmed */
} serving;

/* A folder is served under its last name, which tells clients nothing about this machine's paths. */
mach_status serve_choose_id(const cli_options *options, path *id, mach_err *err) {
    if (options->served_model_name) return path_format(id, err, "%s", options->served_model_name);
    if (!path_is_directory(options->model)) return path_format(id, err, "%s", options->model);
    const char *folder = options->model, *end = folder + strlen(folder);
    while (end > folder && end[-1] == '/') end--;
    char resolved[PATH_MAX];
    if (end > folder && end[-1] == '.' && realpath(folder, resolved)) {
        folder = resolved;
        end = folder + strlen(folder);
    }
    const char *name = end;
    while (name > folder && name[-1] != '/') name--;
    return path_format(id, err, "%.*s", (int)(end - name), name);
}

static void log_cache(engine *e) {
    cache_stats c = engine_statistics(e).cache;
    log_info("cache: a context of %d tokens, up to %d streams, %s%s", engine_context(e),
             engine_max_streams(e), c.memory.budget ? "a prefix cache of up to " : "no prefix cache",
             c.memory.budget ? bytes_text(c.memory.budget).text : "");
    if (c.disk.held.budget)
        log_info("disk cache: %d tokens in %s, of up to %s", (int)c.disk.held.tokens,
                 bytes_text(c.disk.held.bytes).text, bytes_text(c.disk.held.budget).text);
}

static void log_decode_path(const engine *e) {
    const backend *b = engine_backend(e);
    if (!engine_proposes(e, PROPOSER_LOOKUP)) {
        log_info("decode path: %s; no speculation", b->description);
        return;
    }
    char draft[80] = "", block[32] = "adaptive blocks";
    if (b->draft)
        snprintf(draft, sizeof draft, "a DFlash%s draft (%d layers, %s), ",
                 has_selector(b->draft) ? " 2" : "", b->draft->decoder.config.layers,
                 bytes_text(b->draft->decoder.bytes).text);
    if (engine_fixed_block(e)) snprintf(block, sizeof block, "blocks of %d", engine_fixed_block(e));
    log_info("decode path: %s; speculation with %sprompt lookup and jump-forward, in %s", b->description,
             draft, block);
}

static void log_model(const mach_model *m, double seconds) {
    engine *e = model_engine(m);
    const model_traits traits = model_describe(m);
    log_info("architecture: %s, %d layers", traits.architecture, traits.layers);
    log_info("packing: %s, %s, loaded in %.1f s", traits.packing, bytes_text(traits.weight_bytes).text,
             seconds);
    log_info("device: %s", engine_backend(e)->device.type->name);
    log_decode_path(e);
    log_cache(e);
    if (!traits.no_images) log_info("images: up to %d tokens each", engine_vision(e, NULL)->max_tokens);
    if (traits.no_chat) log_warning("%s", traits.no_chat);
}

/* One line of --startup-progress-jsonl. `download` may be NULL. */
static void print_phase(const char *phase, const progress *download) {
    buffer out = {0};
    buffer_puts(&out, "@mach-startup-progress/v1 ");
    json_begin_object(&out, NULL);
    json_write_string(&out, "phase", phase);
    if (download) {
        json_write_int(&out, "completed", (long long)download->done);
        json_write_int(&out, "total", (long long)download->total);
        json_write_string(&out, "unit", "bytes");
    }
    json_end_object(&out);
    print_json_line(&out, NULL);
    fflush(stdout);
}

static void print_download(const progress *p) {
    if (p->unit == PROGRESS_BYTES) print_phase("preparing", p);
}

static void enter_phase(const serving *s, const char *phase) {
    if (s->options.startup_progress) print_phase(phase, NULL);
}

/* Tells `mach ps`. */
static void announce(serving *s, server_state state) {
    server_record *r = &s->record;
    const model_facts facts = s->service.residency && s->loader.device
                                  ? residency_facts(s->service.residency)
                                  : (model_facts){.device = s->options.device, .context = s->options.context};
    snprintf(r->device, sizeof r->device, "%s", facts.device);
    r->context = facts.context;
    r->state = state;
    r->directory = s->loader.directory;
    r->stamp = s->loader.stamp;
    r->no_images = s->options.no_images;
    registration_update(&s->registration, r);
}

/* Or else the heap would stay at its peak size. */
static void trim_once_idle(serving *s) {
    engine_stats now = residency_statistics(s->service.residency);
    if (now.running || now.requests == s->requests_seen) return;
    s->requests_seen = now.requests;
    platform_trim();
}

static mach_status fail_over(serving *s, mach_err cause, mach_err *err) {
    const double began = platform_seconds();
    loader_give_up_device(&s->loader, &cause);
    announce(s, SERVER_LOADING);
    mach_model *model;
    TRY(loader_fail_over(&s->loader, &s->service, &model, err));
    server_follow_plan(s->server);
    announce(s, SERVER_READY);
    log_model(model, platform_seconds() - began);
    return MACH_OK;
}

/* A load that fails costs only the requests that waited for it, unless the GPU itself failed. */
static mach_status load_again(serving *s, mach_err *err) {
    residency *r = s->service.residency;
    announce(s, SERVER_LOADING);
    double began = platform_seconds();
    mach_model *model;
    mach_err why;
    const mach_status status = loader_load(&s->loader, &model, &why);
    if (status == MACH_OK) {
        log_info("loaded the model again, in %.1f s", platform_seconds() - began);
        residency_restore(r, model);
        server_follow_plan(s->server);
    } else if (status == MACH_ERR_DEVICE && residency_facts(r).can_fail_over &&
               checkpoint_stamp(s->loader.directory.text) == s->loader.stamp) {
        return fail_over(s, why, err);
    } else {
        residency_refuse(r, &why);
    }
    announce(s, status == MACH_OK ? SERVER_READY : SERVER_UNLOADED);
    return MACH_OK;
}

static mach_status watch(serving *s, mach_err *err) {
    residency *r = s->service.residency;
    const double idle = s->options.idle_unload;
    while (!interrupt_pending() && (!s->owner || s->owner->wanted(s->owner->self))) {
        const mach_status health = residency_health(r, err);
        if (health != MACH_OK) TRY(residency_is_failing_over(r) ? fail_over(s, *err, err) : health);
        service_tend(&s->service);
        trim_once_idle(s);
        if (idle > 0 && residency_unload_if_idle(r, idle)) {
            announce(s, SERVER_UNLOADED);
            log_info("unloaded the model, after %g s without a request", idle);
        }
        if (residency_is_awaited(r)) TRY(load_again(s, err));
        poll(NULL, 0, WATCH_MS);
    }
    log_info("stopping");
    return MACH_OK;
}

/* These two replace the message for a port that is in use, if Mach is what holds it. */

static bool blame_own_server(int port, mach_err *err) {
    server_record *servers;
    size_t count, i = 0;
    if (registry_list(&servers, &count, NULL) != MACH_OK) count = 0;
    while (i < count && servers[i].port != port) i++;
    if (i < count)
        error_set(err, MACH_ERR_NETWORK,
                  "port %d " PORT_IN_USE " by Mach, which serves %s; stop that with 'mach stop --port %d', "
                  "or choose another with --port (0 picks a free one)",
                  port, servers[i].model_id.text, port);
    free(servers);
    return i < count;
}

static void blame_other_server(const cli_options *o, mach_err *err) {
    buffer request = {0}, answer = {0};
    buffer_puts(&request, "GET /v1/models HTTP/1.0\r\n\r\n");
    if (socket_ask(o->host, o->port, &request, 1, &answer, NULL) == MACH_OK && answer.size &&
        strstr(answer.data, "\"owned_by\":\"mach\""))
        error_set(
            err, MACH_ERR_NETWORK,
            "port %d " PORT_IN_USE
            " by Mach, run by another user or a service; choose another with --port (0 picks a free one)",
            o->port);
    buffer_free(&request);
    buffer_free(&answer);
}

static mach_status take_port(serving *s, mach_err *err) {
    const cli_options *o = &s->options;
    server_options wanted = {
        .host = o->host,
        .port = o->port,
        .guard = {.api_key = o->api_key,
                  .origins = o->allow_origins.items,
                  .origin_count = o->allow_origins.count,
                  .hosts = o->allow_hosts.items,
                  .host_count = o->allow_hosts.count},
    };
    mach_status status = server_open(&wanted, &s->server, err);
    if (status == MACH_ERR_NETWORK && strstr(err->message, PORT_IN_USE) && !blame_own_server(o->port, err))
        blame_other_server(o, err);
    TRY(status);
    s->record.port = server_port(s->server);
    snprintf(s->record.url, sizeof s->record.url, "%s", server_url(s->server));
    return MACH_OK;
}

/* A server that comes and goes, or whose model does, keeps its prefixes on disk unless told otherwise. */
static mach_status choose_disk_cache(serving *s, mach_err *err) {
    cli_options *o = &s->options;
    if (o->disk_kv_dir || o->no_prefix_cache || (!s->owner && o->idle_unload == 0)) return MACH_OK;
    path folder;
    TRY(directory_of_user("XDG_CACHE_HOME", ".cache", &folder, err));
    o->disk_kv_dir = s->disk_cache.text;
    return path_format(&s->disk_cache, err, "%s/prefixes", folder.text);
}

static mach_status load(serving *s, mach_err *err) {
    double began = platform_seconds();
    announce(s, SERVER_LOADING);
    enter_phase(s, "preparing");
    TRY(loader_open(&s->loader, &s->options, err));
    announce(s, SERVER_LOADING);
    /* A script may wait for any of the original's phases, in its order. Here one load does the work of four,
     * so the three around `loading_weights` pass at once. */
    enter_phase(s, "configuring_experts");
    enter_phase(s, "loading_weights");
    mach_model *model;
    TRY(loader_load(&s->loader, &model, err));
    enter_phase(s, "loading_tokenizer");
    enter_phase(s, "warming_up");
    log_model(model, platform_seconds() - began);
    advise_draft(&s->options, engine_backend(model_engine(model)));
    const service_options wanted = options_for_service(&s->options, s->record.model_id.text);
    return service_open(&s->service, model, &wanted, err);
}

static mach_status serve(serving *s, mach_err *err) {
    TRY(serve_choose_id(&s->options, &s->record.model_id, err));
    if (!path_is_directory(s->options.model))
        TRY(path_format(&s->record.repository, err, "%s", s->options.model));
    TRY(take_port(s, err));
    TRY(choose_disk_cache(s, err));
    if (s->options.log_prompts) TRY(prompt_log_prepare(s->options.log_prompts, err));
    TRY(load(s, err));

    interrupt_catch(SIGINT);
    interrupt_catch(SIGTERM);
    enter_phase(s, "starting_server");
    announce(s, SERVER_READY);
    TRY(server_start(s->server, &s->service, err));
    log_info("serving %s on %s/v1", s->record.model_id.text, s->record.url);
    if (s->owner) s->owner->ready(s->owner->self, s->record.port);
    return watch(s, err);
}

mach_status serve_model(const cli_options *options, const serve_owner *owner, mach_err *err) {
    signal(SIGPIPE, SIG_IGN); /* whoever reads the log may leave */
    platform_share_heap();
    if (options->startup_progress) progress_redirect(print_download);
    serving s = {.options = *options, .owner = owner};
    mach_status status = serve(&s, err);
    server_close(s.server);
    service_close(&s.service);
    loader_close(&s.loader);
    registration_close(&s.registration);
    return status;
}

mach_status command_serve(const cli_options *options, mach_err *err) {
    return serve_model(options, NULL, err);
}
