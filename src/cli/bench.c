/* `mach bench`: times the serving engine on distinct random prompts.
 *
 * The streams go through each phase together, because the engine is held at its end: first the untimed depth,
 * then the prompts up to every stream's first token, then decoding. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/platform.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/draft.h"
#include "cli/command.h"
#include "engine/engine.h"
#ifndef MACH_ENGINE_ONLY
#include "hub/hub.h"
#endif

enum {
    WARM_UP_ROWS = 128, /* enough to reach nearly every expert's weights */
    WARM_UP_TOKENS = 4,
    REHEARSED_DEPTH = 1024, /* enough to reach the kernels of deep attention */
};

typedef struct workload {
    int streams;
    int depth;
    int prompt;
    int generate;
} workload;

typedef struct phase {
    double tokens;
    double seconds;
} phase;

typedef struct timing {
    phase prefill;
    phase decode;
    double rounds; /* of decoding, as the engine counts them */
    double round_seconds;
    double drafted;
    double accepted;
} timing;

typedef struct bench {
    engine *engine;
    sampling_params sampling;
    int spare_tokens;  /* further tokens that a reply may have, so that its last rounds are whole */
    uint64_t requests; /* so far: each gets its own prompt and seed */
    int32_t *tokens;   /* [context] */
    generation *generations[MAX_SEQUENCES]; /* NULL past those that are open */
} bench;

static mach_status submit(bench *b, const workload *w, generation **out, mach_err *err) {
    uint64_t seed = b->requests++, vocab = (uint64_t)engine_backend(b->engine)->weights->config.vocab;
    engine_request request = {
        .prompt = b->tokens,
        .prompt_count = w->depth + w->prompt,
        .max_tokens = 1 + w->generate + (w->generate ? b->spare_tokens : 0),
        .choices = 1,
        .sampling = b->sampling,
        .seed = seed,
        .logprobs = -1,
    };
    for (int i = 0; i < request.prompt_count; i++) b->tokens[i] = (int32_t)(random_word(seed, i) % vocab);
    return engine_submit(b->engine, &request, out, err);
}

/* Takes an event from each stream in turn, until all have had their tokens or are done. */
static mach_status read_replies(bench *b, const workload *w, int *tokens, mach_err *err) {
    for (int n = 0; n <= w->generate; n++) {
        for (int i = 0; i < w->streams; i++) {
            engine_event event;
            TRY(generation_next(b->generations[i], -1, &event, err));
            *tokens += event.kind == EVENT_TOKEN;
        }
    }
    return MACH_OK;
}

static void count_rounds(timing *t, const engine_stats *stats, double sign) {
    proposer_stats all = engine_total_proposals(stats);
    t->rounds += sign * (double)stats->steps;
    t->round_seconds += sign * stats->decode.seconds;
    t->drafted += sign * (double)all.drafted;
    t->accepted += sign * (double)all.accepted;
}

static mach_status memory_short(const workload *w, mach_err *err) {
    return FAIL(err, MACH_ERR_MEMORY,
                "%d streams of %d tokens do not fit in memory together; lower --streams, --depth or --prompt",
                w->streams, w->depth + w->prompt + w->generate);
}

static mach_status time_phases(bench *b, const workload *w, timing *t, mach_err *err) {
    engine *e = b->engine;
    engine_set_horizon(e, 0);
    for (int i = 0; i < w->streams; i++) TRY(submit(b, w, &b->generations[i], err));
    engine_wait_idle(e);
    engine_stats before = engine_statistics(e);
    if (before.waiting) return memory_short(w, err);
    engine_set_horizon(e, w->depth);
    engine_wait_idle(e);

    double start = platform_seconds();
    engine_set_horizon(e, w->depth + w->prompt);
    engine_wait_idle(e);
    double prefilled = platform_seconds();
    engine_stats between = engine_statistics(e);
    engine_set_horizon(e, INT_MAX);
    int tokens = 0;
    TRY(read_replies(b, w, &tokens, err));
    double decoded = platform_seconds();

    engine_set_horizon(e, 0);
    engine_wait_idle(e);
    engine_stats after = engine_statistics(e);
    if (after.preemptions != before.preemptions) return memory_short(w, err);
    count_rounds(t, &between, -1);
    count_rounds(t, &after, 1);
    t->prefill.tokens += (double)w->streams * w->prompt;
    t->prefill.seconds += prefilled - start;
    t->decode.tokens += tokens - w->streams;
    t->decode.seconds += decoded - prefilled;
    return MACH_OK;
}

/* Streams beyond those that the engine runs together go in further waves, as they would in a server. */
static mach_status time_workload(bench *b, const workload *w, timing *t, mach_err *err) {
    *t = (timing){0};
    workload wave = *w;
    for (int left = w->streams; left > 0; left -= wave.streams) {
        wave.streams = MIN(left, engine_max_streams(b->engine));
        mach_status status = time_phases(b, &wave, t, err);
        for (int i = 0; i < wave.streams; i++) {
            generation_release(b->generations[i]);
            b->generations[i] = NULL;
        }
        TRY(status);
    }
    return MACH_OK;
}

static mach_status warm_up(bench *b, int streams, mach_err *err) {
    workload w = {.streams = MIN(streams, engine_max_streams(b->engine)), .generate = WARM_UP_TOKENS};
    int room = engine_context(b->engine) - 1 - WARM_UP_TOKENS - b->spare_tokens; /* so that it also decodes */
    w.prompt = MAX(MIN(CEIL_DIV(WARM_UP_ROWS, w.streams), room), 1);
    timing unused;
    return time_workload(b, &w, &unused, err);
}

/* A GPU's driver may compile a kernel on its first use, and each size of step has its own kernels. */
static mach_status rehearse(bench *b, workload w, mach_err *err) {
    w.depth = MIN(w.depth, REHEARSED_DEPTH);
    timing unused;
    return time_workload(b, &w, &unused, err);
}

static double rate(phase p) {
    return p.tokens > 0 ? p.tokens / p.seconds : 0;
}

static double round_ms(const timing *t) {
    return t->rounds > 0 ? 1e3 * t->round_seconds / t->rounds : 0;
}

static json_object *json_real(double x) {
    char text[32];
    snprintf(text, sizeof text, "%.2f", x);
    return json_object_new_double_s(x, text);
}

static mach_status print_json(bench *b, const workload *w, const timing *t, mach_err *err) {
    const backend *device = engine_backend(b->engine);
    json_object *o = json_object_new_object();
    if (!o) return FAIL_MEMORY(err);
    json_object_object_add(o, "device", json_object_new_string(device->device.type->name));
    json_object_object_add(o, "description", json_object_new_string(device->description));
    json_object_object_add(o, "streams", json_object_new_int(w->streams));
    json_object_object_add(o, "depth", json_object_new_int(w->depth));
    json_object_object_add(o, "prompt", json_object_new_int(w->prompt));
    json_object_object_add(o, "generate", json_object_new_int(w->generate));
    json_object_object_add(o, "temperature", json_real(b->sampling.temperature));
    json_object_object_add(o, "prefill_tok_s", json_real(rate(t->prefill)));
    json_object_object_add(o, "decode_tok_s", json_real(rate(t->decode)));
    if (b->spare_tokens) {
        json_object_object_add(o, "round_ms", json_real(round_ms(t)));
        json_object_object_add(o, "rounds", json_object_new_int64((int64_t)t->rounds));
        json_object_object_add(o, "specdec_drafted", json_object_new_int64((int64_t)t->drafted));
        json_object_object_add(o, "specdec_accepted", json_object_new_int64((int64_t)t->accepted));
    }
    const host_weights host = placement_measure(&device->placement, &device->movable);
    json_object_object_add(o, "host_expert_layers", json_object_new_int(host.expert_layers));
    json_object_object_add(o, "bus_bytes_per_token", json_object_new_uint64(host.bus_bytes_per_token));
    json_object_object_add(o, "peak_memory_bytes", json_object_new_uint64(engine_peak_memory(b->engine)));
    const char *line =
        json_object_to_json_string_ext(o, JSON_C_TO_STRING_PLAIN | JSON_C_TO_STRING_NOSLASHESCAPE);
    if (line) puts(line);
    json_object_put(o);
    return line ? MACH_OK : FAIL_MEMORY(err);
}

static void print_heading(const bench *b) {
    const backend *device = engine_backend(b->engine);
    printf("%s (%s), context %d, temperature %g\n", device->device.type->name, device->description,
           engine_context(b->engine), (double)b->sampling.temperature);
    printf("streams    depth   prompt generate  prefill tok/s  decode tok/s  peak memory%s\n",
           b->spare_tokens ? "  ms a round  drafted  accepted" : "");
}

static void print_row(bench *b, const workload *w, const timing *t) {
    printf("%7d %8d %8d %8d %14.2f %13.2f %9.2f GB", w->streams, w->depth, w->prompt, w->generate,
           rate(t->prefill), rate(t->decode), (double)engine_peak_memory(b->engine) / 1e9);
    if (b->spare_tokens) printf(" %11.2f %8.0f %9.0f", round_ms(t), t->drafted, t->accepted);
    putchar('\n');
}

static mach_status run_workload(bench *b, const workload *w, bool json, mach_err *err) {
    int together = engine_max_streams(b->engine);
    if (w->streams > together) log_warning("the %d streams run only %d at a time", w->streams, together);
    timing t;
    TRY(warm_up(b, w->streams, err));
    if (engine_backend(b->engine)->device.type->is_gpu) TRY(rehearse(b, *w, err));
    TRY(time_workload(b, w, &t, err));
    if (json)
        TRY(print_json(b, w, &t, err));
    else
        print_row(b, w, &t);
    fflush(stdout);
    return MACH_OK;
}

static mach_status run_workloads(bench *b, const cli_options *o, mach_err *err) {
    if (!o->json) print_heading(b);
    for (int d = 0; d < o->depths.count; d++) {
        for (int p = 0; p < o->prompt_lengths.count; p++) {
            for (int s = 0; s < o->streams.count; s++) {
                workload w = {.streams = o->streams.items[s],
                              .depth = o->depths.items[d],
                              .prompt = o->prompt_lengths.items[p],
                              .generate = o->generate};
                TRY(run_workload(b, &w, o->json, err));
            }
        }
    }
    return MACH_OK;
}

static int largest(const integer_list *list) {
    int max = 0;
    for (int i = 0; i < list->count; i++) max = MAX(max, list->items[i]);
    return max;
}

static int spare_tokens_for(const cli_options *o) {
    bool speculates = !o->target_only && (o->draft_dir || o->draft_block || o->synthetic_draft);
    return speculates ? 2 * MAX_VERIFY_SPAN : 0;
}

/* A context that is exactly long enough costs the last token, since the first comes from the prefill. */
static mach_status choose_context(const cli_options *o, int model_limit, int *context, mach_err *err) {
    int needed = largest(&o->depths) + largest(&o->prompt_lengths) + MAX(o->generate, 1);
    if (needed > model_limit)
        return FAIL(err, MACH_ERR_ARGUMENT,
                    "--depth, --prompt and --generate come to %d tokens, but the model takes %d; lower them",
                    needed, model_limit);
    if (o->context && needed > o->context)
        return FAIL(err, MACH_ERR_ARGUMENT,
                    "--depth, --prompt and --generate come to %d tokens, but --context is %d; raise it",
                    needed, o->context);
    *context = o->context
                   ? o->context
                   : MIN(MAX(needed, WARM_UP_ROWS + WARM_UP_TOKENS) + 1 + spare_tokens_for(o), model_limit);
    return MACH_OK;
}

static mach_status bench_checkpoint(const checkpoint *c, const draft_model *draft, const cli_options *o,
                                    mach_err *err) {
    const weights *w = checkpoint_weights(c);
    const generation_defaults *d = checkpoint_defaults(c);
    engine_options options = options_for_engine(o);
    options.files = checkpoint_files(c);
    if (!o->max_streams) options.max_streams = largest(&o->streams);
    options.cache.off |= o->prefix_cache_max_gb < 0;
    if (options.cache.folder) log_warning("the benchmark's random prompts are kept out of the disk cache");
    options.cache.folder = NULL;
    options.speculation.off = !spare_tokens_for(o);
    options.backend.draft = draft ? draft_model_weights(draft) : NULL;
    TRY(choose_context(o, w->config.max_positions, &options.backend.context, err));
    bench b = {.spare_tokens = spare_tokens_for(o),
               .sampling = {
                   .temperature = o->temperature >= 0 ? o->temperature : d->temperature,
                   .top_k = d->top_k,
                   .top_p = d->top_p,
                   .min_p = d->min_p,
                   .repetition_penalty = d->repetition_penalty,
                   .presence_penalty = d->presence_penalty,
                   .frequency_penalty = d->frequency_penalty,
               }};
    TRY(engine_open(w, &options, &b.engine, err));
    b.tokens = calloc((size_t)engine_context(b.engine), sizeof *b.tokens);
    mach_status status = b.tokens ? run_workloads(&b, o, err) : FAIL_MEMORY(err);
    free(b.tokens);
    engine_close(b.engine);
    return status;
}

static mach_status synthesize(const cli_options *o, checkpoint **out, mach_err *err) {
    enum { MAX_CONFIG_BYTES = 1 << 20 };
    buffer config = {0};
    if (o->synthetic_config) TRY(file_read_text(o->synthetic_config, MAX_CONFIG_BYTES, &config, err));
    const bool four_bits = o->synthetic_bits && strcmp(o->synthetic_bits, "4") == 0;
    const synthetic_options options = {.config = o->synthetic_config && !config.data ? "" : config.data,
                                       .format = four_bits ? SYNTHETIC_CONVERTED : SYNTHETIC_PUBLISHED};
    const mach_status status = checkpoint_synthesize(&options, out, err);
    buffer_free(&config);
    return status;
}

static mach_status open_checkpoint(const cli_options *o, checkpoint **out, mach_err *err) {
    if (o->synthetic) return synthesize(o, out, err);
#ifdef MACH_ENGINE_ONLY
    return checkpoint_open(o->model, out, err);
#else
    path directory;
    TRY(hub_resolve(o->model, &directory, err));
    return checkpoint_open(directory.text, out, err);
#endif
}

static bool has_synthetic_draft(const cli_options *o) {
    return o->synthetic_draft || (o->synthetic && o->draft_block && !o->draft_dir);
}

/* A benchmark must not time something else than was asked for, so here a bad draft is a failure. */
static mach_status open_draft(const cli_options *o, const weights *target, draft_model **out, mach_err *err) {
    if (o->target_only) return MACH_OK;
    const draft_quant quant = options_for_engine(o).speculation.draft_quant;
    if (!o->draft_dir) {
        const synthetic_draft_options kind = {.dflash2 = strcmp(o->draft_kind, "dflash2") == 0};
        return has_synthetic_draft(o) ? draft_synthesize(&kind, target, quant, out, err) : MACH_OK;
    }
#ifdef MACH_ENGINE_ONLY
    return draft_open(o->draft_dir, target, quant, out, err);
#else
    path directory;
    TRY(hub_resolve_draft(o->draft_dir, &directory, err));
    return draft_open(directory.text, target, quant, out, err);
#endif
}

mach_status command_bench(const cli_options *options, mach_err *err) {
    if (options->synthetic == (options->model != NULL))
        return FAIL(err, MACH_ERR_ARGUMENT,
                    "name either a model or --synthetic: mach bench MODEL|--synthetic");
    if ((options->synthetic_config || options->synthetic_bits) && !options->synthetic)
        return FAIL(err, MACH_ERR_ARGUMENT, "--synthetic-%s needs --synthetic",
                    options->synthetic_config ? "config" : "bits");
    if (options->synthetic_draft && options->draft_dir)
        return FAIL(err, MACH_ERR_ARGUMENT, "give either --draft-dir or --synthetic-draft");
    if (strcmp(options->draft_kind, "dflash2") == 0 && !has_synthetic_draft(options))
        return FAIL(err, MACH_ERR_ARGUMENT, "--draft-kind needs --synthetic-draft");

    /* What is wrong whatever the model is should not have to wait for gigabytes of weights. */
    device_info device;
    int context;
    TRY(device_probe(options->device, &device, err));
    TRY(choose_context(options, INT_MAX, &context, err));

    checkpoint *c;
    TRY(open_checkpoint(options, &c, err));
    draft_model *draft = NULL;
    mach_status status = open_draft(options, checkpoint_weights(c), &draft, err);
    if (status == MACH_OK) status = bench_checkpoint(c, draft, options, err);
    draft_close(draft);
    checkpoint_close(c);
    return status;
}
