/* The weights come first, then the tower and the draft if a useful context remains, then one whole context,
 * then further streams, and last the prefix cache. An expanded spine comes before all but a long context.
 * Weights move to host memory only where a GPU would otherwise lack the tower, or a context for an agent. */
#include "engine/memory_plan.h"

#include "backend/tower.h"

enum {
    MAX_REQUEST_BYTES = 512 << 20,
    TOKENS_PER_STREAM = 4096,       /* a stream gets a state only if this much KV cache is left for it */
    CONTEXT_BESIDE_TOWER = 8192,    /* that the tower must leave, if no context was asked for */
    SNAPSHOTS_PER_CONVERSATION = 4, /* its preamble, two at its prompt's end, and its reply's */
    ESTIMATED_ROWS = 512,           /* in a step; no back end has fewer */
};

/* ---- What a model needs ---- */

static footprint footprint_of(const backend *b) {
    return (footprint){
        .load_bytes = b->load_bytes,
        .expansion_bytes = b->expansion_bytes,
        .block_bytes = {b->block_bytes[BLOCK_PAGE], b->block_bytes[BLOCK_STATE]},
        .max_rows = b->max_rows,
        .runs_tower = b->ops->open_tower != NULL,
        .movable = b->movable,
    };
}

static mach_status measure(const device_info *device, const weights *w, const backend_options *options,
                           footprint *out, mach_err *err) {
    backend *b;
    TRY(backend_create(device, w, options, &b, err));
    *out = footprint_of(b);
    b->ops->close(b);
    return MACH_OK;
}

static size_t tower_bytes(const vision_options *vision) {
    return vision->weights ? tower_memory(vision->weights, engine_image_tokens(vision) * CELL_PATCHES) : 0;
}

mach_status model_needs_measure(const device_info *device, const weights *w, const engine_options *options,
                                model_needs *out, mach_err *err) {
    backend_options wanted = engine_backend_options(w, options);
    *out = (model_needs){
        .max_positions = w->config.max_positions,
        .has_draft = wanted.draft != NULL,
        .tower_bytes = tower_bytes(&options->vision),
    };
    if (wanted.draft) (void)measure(device, w, &wanted, &out->with_draft, &out->draft_fault);
    wanted.draft = NULL;
    return measure(device, w, &wanted, &out->alone, err);
}

model_needs model_needs_estimate(const device_info *device, const model_config *config, size_t weight_bytes) {
    size_t values = (size_t)config->value_heads * config->value_dim;
    size_t conv_channels = (size_t)2 * config->key_heads * config->key_dim + values;
    size_t state_floats = values * config->key_dim + conv_channels * (CONV_TAPS - 1);
    model_needs needs = {
        .max_positions = config->max_positions,
        .alone =
            {
                .load_bytes = weight_bytes,
                .block_bytes[BLOCK_PAGE] =
                    kv_page_bytes(config, config->head_dim, device->type->kv_element_bytes),
                .block_bytes[BLOCK_STATE] = config->deltanet_layers * state_floats * sizeof(float),
                .max_rows = ESTIMATED_ROWS,
            },
    };
    if (!config->experts) return needs;
    movable_weights *m = &needs.alone.movable;
    m->active_share = (double)config->active_experts / config->experts;
    m->staging_bytes = weight_bytes / 4 * 3 / config->layers;
    for (int layer = 0; layer < config->layers; layer++) m->expert_bytes[layer] = m->staging_bytes;
    return needs;
}

size_t sequence_bytes(const footprint *f, int tokens) {
    return (size_t)CEIL_DIV(tokens, PAGE_TOKENS) * f->block_bytes[BLOCK_PAGE] + f->block_bytes[BLOCK_STATE];
}

/* ---- Placement ---- */

/* The start of a plan: its footprint, once these weights are in host memory. */
static memory_plan plan_with(const footprint *f, const placement *moved) {
    memory_plan p = {.footprint = *f, .placement = *moved, .host = placement_measure(moved, &f->movable)};
    p.footprint.load_bytes = f->load_bytes + p.host.staging_bytes - p.host.pinned_bytes;
    return p;
}

/* The embedding, and `count` of the `layers` that have experts. They are spread evenly, so that in prefill
 * each one's copy overlaps the layers before it. */
static placement spread(const movable_weights *m, bool embedding, int count, int layers) {
    placement p = {.embedding = embedding};
    for (int layer = 0, i = 0; i < layers; layer++) {
        if (!m->expert_bytes[layer]) continue;
        p.experts[layer] = (i + 1) * count / layers > i * count / layers;
        i++;
    }
    return p;
}

/* Moves as little as leaves `room` on the device, or else as much as the host can pin. The embedding goes
 * first, since a token reads only one row of it, and the staging buffer last. */
static memory_plan make_room(const footprint *f, const device_info *device, size_t room) {
    const movable_weights *m = &f->movable;
    const bool embedding = m->embedding_bytes && m->embedding_bytes <= device->pinnable_bytes;
    int layers = 0;
    for (int layer = 0; layer < MAX_LAYERS; layer++) layers += m->expert_bytes[layer] > 0;

    memory_plan best = plan_with(f, &(placement){0});
    for (int unstaged = 0; unstaged < 2; unstaged++) {
        for (int count = 0; count <= layers; count++) {
            if (best.footprint.load_bytes + room <= device->memory_free) return best;
            placement moved = spread(m, embedding, count, layers);
            moved.unstaged = unstaged;
            const memory_plan p = plan_with(f, &moved);
            if (p.host.pinned_bytes > device->pinnable_bytes) continue;
            if (p.footprint.load_bytes < best.footprint.load_bytes) best = p;
        }
    }
    return best;
}

static mach_status check_weights(const memory_plan *p, const device_info *device, mach_err *err) {
    const footprint *f = &p->footprint;
    const mach_status status = backend_check_fit(device, f->load_bytes + sequence_bytes(f, 1), err);
    if (status != MACH_OK && p->host.pinned_bytes)
        error_prefix(err, "even with %.2f GB in host memory, which is all that can go there",
                     (double)p->host.pinned_bytes / 1e9);
    return status;
}

/* ---- Dividing what the weights leave ---- */

/* How many blocks of `size` bytes fit, up to `max`. */
static int fitting(size_t memory, size_t size, size_t max) {
    return (int)(size ? MIN(memory / size, max) : max);
}

static mach_status reserve_tower(memory_plan *p, const model_needs *needs, const engine_options *options,
                                 int wanted, mach_err *why_not) {
    int asked = options->backend.context;
    int tokens = MIN(asked > 0 ? asked : MAX(wanted, CONTEXT_BESIDE_TOWER), needs->max_positions);
    if (!needs->tower_bytes || options->vision.off)
        return FAIL(why_not, MACH_ERR_UNSUPPORTED, "images are switched off");
    if (!p->footprint.runs_tower)
        return FAIL(why_not, MACH_ERR_UNSUPPORTED, "this device has no vision tower; use the CPU");
    if (needs->tower_bytes + sequence_bytes(&p->footprint, tokens) > p->memory_for_blocks)
        return FAIL(why_not, MACH_ERR_MEMORY,
                    "the vision tower's %.2f GB do not fit beside a context of %d tokens; lower the context, "
                    "or the tokens for an image",
                    (double)needs->tower_bytes / 1e9, tokens);
    p->memory_for_blocks -= needs->tower_bytes;
    return MACH_OK;
}

/* The longest that one sequence can have, up to `max`. Its state fits. */
static int longest_context(const memory_plan *p, int max) {
    const size_t *bytes = p->footprint.block_bytes;
    const int pages =
        fitting(p->memory_for_blocks - bytes[BLOCK_STATE], bytes[BLOCK_PAGE], CEIL_DIV(max, PAGE_TOKENS));
    return MIN(pages * PAGE_TOKENS, max);
}

static mach_status check_context(const memory_plan *p, int context, mach_err *err) {
    const size_t needed = sequence_bytes(&p->footprint, context);
    if (needed <= p->memory_for_blocks) return MACH_OK;
    return FAIL(err, MACH_ERR_MEMORY,
                "a context of %d tokens needs %.2f GB, but the weights leave %.2f GB; lower the context to "
                "%d or less",
                context, (double)needed / 1e9, (double)p->memory_for_blocks / 1e9,
                longest_context(p, context));
}

/* A device that shares the host's memory gives up to a third of what is left, but none that the context
 * needs. */
static void reserve_requests(memory_plan *p, const device_info *device, int context) {
    p->request_bytes = MAX_REQUEST_BYTES;
    if (!device->shares_host_memory) return;
    size_t spare = p->memory_for_blocks - MIN(sequence_bytes(&p->footprint, context), p->memory_for_blocks);
    p->request_bytes = MIN(p->request_bytes, MIN(p->memory_for_blocks / 3, spare));
    p->memory_for_blocks -= p->request_bytes;
}

/* The context may be anything from `shortest`, which fits, to `longest`. */
static void reserve_streams(memory_plan *p, int shortest, int longest, int max_streams) {
    const size_t memory = p->memory_for_blocks;
    const size_t page = p->footprint.block_bytes[BLOCK_PAGE], state = p->footprint.block_bytes[BLOCK_STATE];
    const int context_pages = CEIL_DIV(longest, PAGE_TOKENS);
    const int streams = MIN(max_streams, p->footprint.max_rows); /* each needs a row of every step */

    /* One state more than streams lets choices that wait for a stream keep their prefilled prompt. */
    int states = fitting(memory - (size_t)CEIL_DIV(shortest, PAGE_TOKENS) * page, state, (size_t)streams + 1);
    if (state) {
        size_t per_stream = sequence_bytes(&p->footprint, MIN(longest, TOKENS_PER_STREAM));
        states = MAX(1, fitting(memory, per_stream, (size_t)states));
    }
    int pages = fitting(memory - (size_t)states * state, page, (size_t)states * (size_t)context_pages);

    p->context = pages < context_pages ? pages * PAGE_TOKENS : longest;
    p->streams = MIN(streams, states);
    p->blocks[BLOCK_PAGE] = pages;
    p->blocks[BLOCK_STATE] = states;
}

/* By default the cache may hold half of the memory, and always the longest conversation. It also borrows any
 * block that no stream is using, so it needs further ones only where memory is plentiful. */
static void reserve_prefix_cache(memory_plan *p, const cache_options *options) {
    const size_t memory = p->memory_for_blocks;
    const size_t page = p->footprint.block_bytes[BLOCK_PAGE], state = p->footprint.block_bytes[BLOCK_STATE];
    const size_t context_pages = (size_t)CEIL_DIV(p->context, PAGE_TOKENS);
    const size_t usual = MAX(memory / 2, context_pages * page + SNAPSHOTS_PER_CONVERSATION * state);
    p->cache_bytes = MIN(memory, options->memory_bytes ? options->memory_bytes : usual);

    size_t unclaimed = memory - (size_t)p->blocks[BLOCK_STATE] * state - context_pages * page;
    p->blocks[BLOCK_STATE] += fitting(MIN(unclaimed, p->cache_bytes) / 2, state, MAX_SNAPSHOTS);
    size_t cached_pages = (size_t)fitting(p->cache_bytes, page, MAX_SNAPSHOTS * context_pages);
    p->blocks[BLOCK_PAGE] = fitting(memory - (size_t)p->blocks[BLOCK_STATE] * state, page,
                                    (size_t)p->blocks[BLOCK_PAGE] + cached_pages);
}

/* Completes a plan that has its footprint. Unless a context was asked for, one of `wanted` tokens comes
 * before the tower and further streams. */
static mach_status divide(const model_needs *needs, const device_info *device, const engine_options *options,
                          int wanted, memory_plan *p, mach_err *err) {
    TRY(check_weights(p, device, err));
    p->weights_fit = true;
    p->memory_for_blocks = device->memory_free - p->footprint.load_bytes;
    p->uses_tower = reserve_tower(p, needs, options, wanted, &p->no_tower) == MACH_OK;

    int asked = MIN(options->backend.context, needs->max_positions);
    if (asked > 0) TRY(check_context(p, asked, err));
    const int shortest = asked > 0 ? asked : longest_context(p, wanted);
    reserve_requests(p, device, shortest);
    reserve_streams(p, shortest, asked > 0 ? asked : needs->max_positions, engine_wanted_streams(options));
    if (!options->cache.off) reserve_prefix_cache(p, &options->cache);
    return MACH_OK;
}

/* What is wanted beside the weights is one conversation of an agent's, with its snapshots, and the tower if
 * that can fit at all. */
static mach_status divide_alone(const model_needs *needs, const device_info *device,
                                const engine_options *options, memory_plan *p, mach_err *err) {
    const footprint *f = &needs->alone;
    *p = make_room(f, device, device->memory_free); /* all that can move */
    if (!p->host.pinned_bytes) return divide(needs, device, options, 1, p, err);

    const int asked = options->backend.context;
    const int tokens = MIN(asked > 0 ? asked : AGENT_CONTEXT, needs->max_positions);
    const size_t vision = f->runs_tower && !options->vision.off ? needs->tower_bytes : 0;
    size_t room = sequence_bytes(f, tokens);
    if (p->footprint.load_bytes + room + vision <= device->memory_free) room += vision;
    if (!options->cache.off) room += SNAPSHOTS_PER_CONVERSATION * f->block_bytes[BLOCK_STATE];
    *p = make_room(f, device, room);
    return divide(needs, device, options, tokens, p, err);
}

/* No weights move for a draft's sake: verifying reads several tokens' experts, and so would pay the most. */
static mach_status divide_with_draft(const model_needs *needs, const device_info *device,
                                     const engine_options *options, memory_plan *p, mach_err *err) {
    if (needs->draft_fault.status != MACH_OK)
        return FAIL(err, needs->draft_fault.status, "%s", needs->draft_fault.message);
    *p = plan_with(&needs->with_draft, &(placement){0});
    TRY(divide(needs, device, options, 1, p, err));
    p->uses_draft = true;
    int shortest = MIN(options->speculation.min_context, needs->max_positions);
    if (options->backend.context > 0 || p->context >= shortest) return MACH_OK;
    return FAIL(err, MACH_ERR_MEMORY,
                "it would leave room for a context of only %d tokens; to accept that, set the context to %d",
                p->context, p->context);
}

static mach_status divide_with_draft_or_without(const model_needs *needs, const device_info *device,
                                                const engine_options *options, memory_plan *out,
                                                mach_err *err) {
    mach_err no_draft = {0};
    if (needs->has_draft && divide_with_draft(needs, device, options, out, &no_draft) == MACH_OK)
        return MACH_OK;
    TRY(divide_alone(needs, device, options, out, err));
    out->no_draft = no_draft;
    return MACH_OK;
}

/* Expanding the spine must not cost the draft, the tower or a context that an agent needs. */
static void try_expanding_spine(const model_needs *needs, const device_info *device,
                                const engine_options *options, memory_plan *p) {
    model_needs expanded = *needs;
    expanded.alone.load_bytes += needs->alone.expansion_bytes;
    expanded.with_draft.load_bytes += needs->with_draft.expansion_bytes;
    memory_plan other;
    if (divide_with_draft_or_without(&expanded, device, options, &other, NULL) != MACH_OK) return;
    if (other.uses_draft != p->uses_draft || other.uses_tower != p->uses_tower) return;
    if (other.context < MIN(p->context, AGENT_CONTEXT)) return;
    *p = other;
    p->spine = SPINE_FASTEST;
}

mach_status memory_plan_make(const model_needs *needs, const device_info *device,
                             const engine_options *options, memory_plan *out, mach_err *err) {
    TRY(divide_with_draft_or_without(needs, device, options, out, err));
    if (out->footprint.expansion_bytes) try_expanding_spine(needs, device, options, out);
    return MACH_OK;
}

mach_status memory_plan_for_backend(const backend *b, const engine_options *options, memory_plan *out,
                                    mach_err *err) {
    model_needs needs = {
        .max_positions = b->weights->config.max_positions,
        .alone = footprint_of(b),
        .tower_bytes = tower_bytes(&options->vision),
    };
    *out = (memory_plan){.footprint = needs.alone,
                         .placement = b->placement,
                         .host = placement_measure(&b->placement, &b->movable)};
    TRY(divide(&needs, &b->device, options, 1, out, err));
    out->uses_draft = b->draft != NULL;
    return MACH_OK;
}
