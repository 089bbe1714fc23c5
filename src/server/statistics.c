/* The engine's statistics, as JSON in /v1/stats and /v1/cache/stats, and for Prometheus in /metrics. Each
 * metric is named once, for both forms. None of them waits for a step. */
#include <stdio.h>
#include <time.h>

#include "server/endpoints.h"
#include "server/last_completion.h"
#include "server/openai.h"

typedef enum { GAUGE, COUNTER, DERIVED /* left for Prometheus to work out */ } metric_kind;

typedef struct report {
    buffer *out;
    bool prometheus;
    char prefix[32]; /* of the metrics in the open groups */
} report;

static void write_metric(report *s, metric_kind kind, const char *name, double value, const char *help) {
    if (!s->prometheus) {
        json_write_number(s->out, name, value, 15);
    } else if (kind != DERIVED) {
        char metric[96];
        snprintf(metric, sizeof metric, "mach_%s%s%s", s->prefix, name, kind == COUNTER ? "_total" : "");
        buffer_printf(s->out, "# HELP %s %s\n# TYPE %s %s\n%s %.15g\n", metric, help, metric,
                      kind == COUNTER ? "counter" : "gauge", metric, value);
    }
}

static void write_count(report *s, metric_kind kind, const char *name, uint64_t value, const char *help) {
    write_metric(s, kind, name, (double)value, help);
}

static void write_ratio(report *s, const char *name, double part, double whole) {
    write_metric(s, DERIVED, name, whole > 0 ? round(part / whole * 1e4) / 1e4 : 0, NULL);
}

/* Returns what group_close needs. */
static size_t group_open(report *s, const char *name) {
    size_t size = strlen(s->prefix);
    snprintf(s->prefix + size, sizeof s->prefix - size, "%s_", name);
    if (!s->prometheus) json_begin_object(s->out, name);
    return size;
}

static void group_close(report *s, size_t outer) {
    s->prefix[outer] = '\0';
    if (!s->prometheus) json_end_object(s->out);
}

static void write_tier(report *s, const tier_stats *t, uint64_t hits) {
    write_count(s, COUNTER, "hits", hits, "Requests that resumed from this tier");
    write_count(s, GAUGE, "snapshots", t->snapshots, "Positions that a prompt can resume from");
    write_count(s, GAUGE, "tokens", t->tokens, "Tokens held, shared ones counted once");
    write_count(s, GAUGE, "bytes", t->bytes, "Bytes held");
    write_count(s, GAUGE, "budget_bytes", t->budget, "The most that may be held; 0 if the tier is off");
    write_count(s, COUNTER, "evictions", t->evictions, "Snapshots evicted");
}

static void write_cache(report *s, const service *v, const cache_stats *c) {
    write_count(s, COUNTER, "hits", c->hits, "Requests that reused some of their prompt");
    write_count(s, COUNTER, "misses", c->misses, "Requests that computed all of their prompt");
    write_count(s, COUNTER, "cached_tokens", c->cached_tokens, "Prompt tokens that were not computed again");
    size_t outer = group_open(s, "memory");
    write_tier(s, &c->memory, c->hits - c->disk_hits);
    group_close(s, outer);
    group_open(s, "disk");
    write_tier(s, &c->disk.held, c->disk_hits);
    write_count(s, COUNTER, "writes", c->disk.writes, "Snapshots written");
    write_count(s, COUNTER, "failed_writes", c->disk.failed_writes, "Snapshots that the disk did not take");
    write_count(s, COUNTER, "dropped_writes", c->disk.dropped_writes,
                "Snapshots that found the queue or memory full");
    write_count(s, COUNTER, "failed_reads", c->disk.failed_reads,
                "Snapshots with a missing, damaged or foreign file");
    group_close(s, outer);
    if (s->prometheus) return;
    group_open(s, "specdec_prefix_cache");
    write_count(s, DERIVED, "prefill_tokens_saved", c->cached_tokens, NULL);
    group_close(s, outer);
    completion_record_write(v->last_completion, s->out);
}

static void write_work(report *s, const char *name, const work_stats *work) {
    size_t outer = group_open(s, name);
    write_count(s, COUNTER, "tokens", work->rows, "Tokens computed");
    write_metric(s, COUNTER, "seconds", work->seconds, "The time of the steps that computed them");
    write_ratio(s, "tokens_per_second", (double)work->rows, work->seconds);
    group_close(s, outer);
}

static void write_proposer(report *s, const proposer_stats *p) {
    write_count(s, COUNTER, "trials", p->verifications, "Verifications of draft tokens");
    write_count(s, COUNTER, "drafted", p->drafted, "Draft tokens that were verified");
    write_count(s, COUNTER, "accepted", p->accepted, "Draft tokens that were accepted");
    write_ratio(s, "acceptance", (double)p->accepted, (double)p->drafted);
    write_ratio(s, "tokens_per_trial", (double)(p->accepted + p->verifications), (double)p->verifications);
}

static void write_speculation(report *s, const engine_stats *e) {
    proposer_stats all = engine_total_proposals(e);
    write_count(s, COUNTER, "specdec_drafted", all.drafted, "Draft tokens that were verified");
    write_count(s, COUNTER, "specdec_accepted", all.accepted, "Draft tokens that were accepted");
    write_ratio(s, "specdec_acceptance", (double)all.accepted, (double)all.drafted);
    size_t outer = group_open(s, "speculation");
    write_count(s, COUNTER, "draft_passes", e->draft_passes, "Passes of the draft model");
    for (proposer which = 0; which < PROPOSERS; which++) {
        size_t inner = group_open(s, proposer_names[which]);
        write_proposer(s, &e->proposers[which]);
        group_close(s, inner);
    }
    group_close(s, outer);
}

static void write_memory(report *s, const model_facts *m, const engine_stats *e) {
    uint64_t running = 0, cached = 0, reserved = 0;
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        running += (uint64_t)e->blocks_used[kind] * m->block_bytes[kind];
        cached += (uint64_t)e->blocks_cached[kind] * m->block_bytes[kind];
        reserved += (uint64_t)e->blocks_reserved[kind] * m->block_bytes[kind];
    }
    size_t outer = group_open(s, "memory");
    write_count(s, GAUGE, "weights_bytes", m->weight_bytes, "The model's weights, and the draft's");
    write_count(s, GAUGE, "host_embedding_bytes", m->host.embedding_bytes,
                "The embedding, if a GPU leaves it in host memory");
    write_count(s, GAUGE, "host_expert_bytes", m->host.expert_bytes,
                "Experts that a GPU reads from host memory");
    write_count(s, GAUGE, "host_expert_layers", m->host.expert_layers, "The layers that they belong to");
    write_count(s, GAUGE, "pinned_bytes", m->host.pinned_bytes, "Weights in pinned host memory");
    write_count(s, GAUGE, "bus_bytes_per_token", m->host.bus_bytes_per_token,
                "What decoding a token reads of those experts");
    write_count(s, GAUGE, "running_bytes", running,
                "Pages and states of running replies, and of queued disk writes");
    write_count(s, GAUGE, "cached_bytes", cached, "Pages and states that only the prefix cache holds");
    write_count(s, GAUGE, "reserved_bytes", reserved, "Pages and states taken from the device, used or not");
    write_count(s, GAUGE, "budget_bytes", m->memory_for_blocks,
                "What the device had left for pages and states");
    group_close(s, outer);
}

#define TTFT "mach_time_to_first_token_seconds"

static void write_latencies(report *s, const latency_histogram *w) {
    if (!s->prometheus) {
        size_t outer = group_open(s, "time_to_first_token");
        write_count(s, DERIVED, "count", w->count, NULL);
        write_ratio(s, "mean_seconds", w->seconds, (double)w->count);
        write_ratio(s, "last_seconds", w->last_seconds, 1);
        group_close(s, outer);
        return;
    }
    buffer_puts(s->out,
                "# HELP " TTFT " From a request's arrival at the engine\n# TYPE " TTFT " histogram\n");
    double below = 0, all = (double)w->count;
    for (int i = 0; i < LATENCY_BUCKETS - 1; i++) {
        below += (double)w->buckets[i];
        buffer_printf(s->out, TTFT "_bucket{le=\"%g\"} %.0f\n", latency_bounds[i], below);
    }
    buffer_printf(s->out, TTFT "_bucket{le=\"+Inf\"} %.0f\n" TTFT "_sum %.15g\n" TTFT "_count %.0f\n", all,
                  w->seconds, all);
}

static void write_all(report *s, const service *v) {
    engine_stats e = residency_statistics(v->residency);
    const model_facts m = residency_facts(v->residency);
    write_metric(s, GAUGE, "uptime_seconds", (double)(time(NULL) - v->started), "Since the server was ready");
    write_count(s, COUNTER, "requests", e.requests, "Prompts that the engine took");
    write_count(s, COUNTER, "prompt_tokens", e.prompt_tokens, "Tokens of prompts, cached or not");
    write_count(s, COUNTER, "generated_tokens", e.generated_tokens, "Tokens of replies");
    write_count(s, COUNTER, "steps", e.steps, "Forward passes of the model");
    write_count(s, COUNTER, "chained_steps", e.chained_steps,
                "Of those, begun before the last one had ended");
    write_count(s, COUNTER, "images_encoded", e.images_encoded, "Images that went through the vision tower");
    write_speculation(s, &e);
    write_work(s, "prefill", &e.prefill);
    write_work(s, "decode", &e.decode);
    write_latencies(s, &e.first_token);

    size_t outer = group_open(s, "queue");
    write_metric(s, GAUGE, "running", e.running, "Replies that hold a sequence slot");
    write_metric(s, GAUGE, "waiting", e.waiting, "Replies that wait for one");
    write_count(s, COUNTER, "refusals", e.refusals, "Requests that found the queue full");
    write_count(s, COUNTER, "pauses", e.preemptions, "Preemptions");
    group_close(s, outer);
    write_memory(s, &m, &e);
    group_open(s, "cache");
    write_cache(s, v, &e.cache);
    group_close(s, outer);
}

static mach_status show_stats(exchange *x, field body) {
    (void)body;
    json_begin_object(&x->out, NULL);
    write_all(&(report){.out = &x->out}, x->service);
    completion_record_write(x->service->last_completion, &x->out);
    json_end_object(&x->out);
    return MACH_OK;
}

static mach_status show_cache_stats(exchange *x, field body) {
    (void)body;
    engine_stats e = residency_statistics(x->service->residency);
    json_begin_object(&x->out, NULL);
    write_cache(&(report){.out = &x->out}, x->service, &e.cache);
    json_end_object(&x->out);
    return MACH_OK;
}

static mach_status show_metrics(exchange *x, field body) {
    (void)body;
    x->content_type = "text/plain; version=0.0.4; charset=utf-8";
    write_all(&(report){.out = &x->out, .prometheus = true}, x->service);
    return MACH_OK;
}

const endpoint stats_endpoint = {
    .begin = show_stats, .write_error = openai_write_error, .needs_no_model = true};
const endpoint cache_stats_endpoint = {
    .begin = show_cache_stats, .write_error = openai_write_error, .needs_no_model = true};
const endpoint metrics_endpoint = {
    .begin = show_metrics, .write_error = openai_write_error, .needs_no_model = true};
