/* A round is an optional pass of the draft model, and then a step. Verifying is not free, above all in a
 * mixture of experts, where each row brings experts of its own. So a round maximises expected tokens over
 * cost.
 *
 * A *forecast* is the probability that each token of a proposal is accepted. A *block* is the rows of one
 * sequence in the draft model's pass: its last token and those to draft, as in DFlash. A *probe* is a pass
 * that runs only to measure the acceptance rate. */
#include "engine/speculator.h"

#include "base/platform.h"

/* A draft model that seems to give no speedup still gets this share of the time for probes, in case the
 * text has changed. */
static const double PROBE_SHARE = 1.0 / 128;
enum { MAX_EXTRA_PROBES = 8 }; /* in a row, each because the one before was accepted */

/* Costs are learned only when the size of steps changes. So once in EXPLORING_ROUNDS a round verifies
 * nothing, and once a round takes rows and the draft model to be cheaper than they seem, by
 * EXPLORING_DISCOUNT. */
enum { EXPLORING_ROUNDS = 64, UNCERTAIN_ROUNDS = 3 /* while little is known */ };
static const double EXPLORING_DISCOUNT = 0.5;

static const int BLOCK_SIZES[] = {4, 8, MAX_VERIFY_SPAN}; /* that the draft model may run with */

mach_status speculator_open(speculator *s, backend *b, const speculation_options *options, int slots,
                            mach_err *err) {
    *s = (speculator){.block = options->block};
    if (options->off || b->max_verify_rows == 0) return MACH_OK;
    s->max_rows = MIN(b->max_verify_rows, MAX_COST_ROWS - MAX_SEQUENCES);
    cost_model_init(&s->costs);
    s->step_costs = arena_alloc(&s->storage, (size_t)s->max_rows, sizeof *s->step_costs);
    s->forecasts = arena_alloc(&s->storage, (size_t)slots, sizeof *s->forecasts);
    s->draft_counts = arena_alloc(&s->storage, (size_t)slots, sizeof *s->draft_counts);
    if (!s->step_costs || !s->forecasts || !s->draft_counts) return FAIL_MEMORY(err);
    return drafter_open(&s->drafter, b, s->max_rows, err);
}

void speculator_close(speculator *s) {
    drafter_close(&s->drafter);
    arena_free(&s->storage);
}

mach_status speculator_admit(speculator *s, sequence *q, mach_err *err) {
    const engine_request *r = &q->generation->request;
    const controller *c = sequence_controller(q);
    if (!s->max_rows || q->speculation_disabled || (c && c->advance && !c->restore)) return MACH_OK;
    return proposals_open(&q->proposals, &s->global, r->prompt_count + r->max_tokens, err);
}

/* The reply's last token needs no row, so it is never drafted. */
int speculator_max_draft_tokens(const speculator *s, const sequence *q, int ahead) {
    int left = q->generation->request.max_tokens - q->reply_count - ahead;
    return q->proposals.global && !q->generation->slow_masks
               ? MIN(s->block ? s->block : MAX_VERIFY_SPAN, left) - 1
               : 0;
}

/* ---- Allocating rows ---- */

typedef struct round_plan {
    speculator *speculator;
    sequence *const *sequences;
    int count;
    int max_drafted;
    int costs_known;  /* the items of `step_costs` that are filled in */
    int extra_probes; /* the speculator's, after this round */
    double discount;  /* on the costs of speculating, in a round that explores */
} round_plan;

static double step_cost(round_plan *r, int drafted) {
    speculator *s = r->speculator;
    for (; r->costs_known <= drafted; r->costs_known++) {
        double cost = cost_of_step(&s->costs, r->count + r->costs_known);
        s->step_costs[r->costs_known] =
            r->costs_known ? cost - r->discount * (cost - s->step_costs[0]) : cost;
    }
    return s->step_costs[drafted];
}

/* Greedily gives up to `max` rows, each to the likeliest draft token left in `forecasts`, and counts them
 * in `draft_counts`. Returns the best ratio of expected tokens to cost on the way, and in `*best_count`
 * the rows at that point. A sequence's first draft token takes two verification rows, since its last real
 * token becomes one too. */
static double allocate_rows(round_plan *r, double draft_cost, int max, int *best_count) {
    const forecast *forecasts = r->speculator->forecasts;
    int *draft_counts = r->speculator->draft_counts, rows_left = r->speculator->max_rows;
    memset(draft_counts, 0, (size_t)r->count * sizeof *draft_counts);
    double tokens = r->count, best = tokens / (step_cost(r, 0) + draft_cost);
    *best_count = 0;
    for (int given = 1; given <= max; given++) {
        int taker = -1;
        float probability = -1;
        for (int i = 0; i < r->count; i++) {
            bool fits = draft_counts[i] < forecasts[i].count && rows_left >= (draft_counts[i] ? 1 : 2);
            if (fits && forecasts[i].probabilities[draft_counts[i]] > probability)
                taker = i, probability = forecasts[i].probabilities[draft_counts[i]];
        }
        if (taker < 0) break;
        rows_left -= draft_counts[taker]++ ? 1 : 2;
        tokens += probability;
        double rate = tokens / (step_cost(r, given) + draft_cost);
        if (rate > best) best = rate, *best_count = given;
    }
    return best;
}

static void gather_forecasts(const round_plan *r) {
    for (int i = 0; i < r->count; i++) r->speculator->forecasts[i] = r->sequences[i]->proposals.forecast;
}

/* ---- Drafting ---- */

/* Lays out a draft pass for as many sequences as fit, and puts their forecasts for it in `forecasts`.
 * Unless it is for `all`, it leaves out those that have a better proposal already. */
static void lay_out_draft(const round_plan *r, int block, bool all) {
    speculator *s = r->speculator;
    drafter_clear(&s->drafter);
    gather_forecasts(r);
    for (int i = 0; i < r->count; i++) {
        forecast f = proposals_forecast_draft(&r->sequences[i]->proposals,
                                              MIN(block, s->drafter.backend->draft->block) - 1);
        bool wanted = f.count && (all || f.tokens > s->forecasts[i].tokens);
        if (!wanted || s->drafter.step.rows + 1 + f.count > s->max_rows) continue;
        drafter_add(&s->drafter, r->sequences[i], 1 + f.count);
        s->forecasts[i] = f;
    }
}

/* The block size with the best ratio of tokens to cost, or 0 if the draft model should not run. Until a
 * pass has been timed, only the smallest is considered. */
static int choose_block_size(round_plan *r) {
    const speculator *s = r->speculator;
    int chosen = 0, unused;
    gather_forecasts(r);
    double best = allocate_rows(r, 0, r->max_drafted, &unused);
    for (size_t i = 0; i < (cost_model_knows_draft(&s->costs) ? COUNT_OF(BLOCK_SIZES) : 1); i++) {
        lay_out_draft(r, BLOCK_SIZES[i], false);
        if (!s->drafter.step.rows) continue;
        double cost = (1 - r->discount) * cost_of_draft(&s->costs, s->drafter.step.rows);
        double rate = allocate_rows(r, cost, r->max_drafted, &unused);
        if (rate > best) best = rate, chosen = BLOCK_SIZES[i];
    }
    return chosen;
}

/* Leaves in the drafter the pass to run, if any: one that gives a speedup, or else a probe. */
static void plan_draft(round_plan *r) {
    speculator *s = r->speculator;
    int block = s->block ? s->block : choose_block_size(r);
    lay_out_draft(r, block ? block : BLOCK_SIZES[0], s->block != 0);
    if (block || !s->drafter.step.rows) return;

    bool due = s->since_draft * PROBE_SHARE >= cost_of_draft(&s->costs, s->drafter.step.rows);
    int promising = 0;
    for (int i = 0; i < s->drafter.step.span_count; i++)
        promising += proposals_draft_beat_forecast(&s->drafter.sequences[i]->proposals, BLOCK_SIZES[0] - 1);
    bool underrated = 2 * promising > s->drafter.step.span_count && s->extra_probes < MAX_EXTRA_PROBES;
    r->extra_probes = due ? 0 : s->extra_probes + underrated;
    if (!due && !underrated) drafter_clear(&s->drafter);
}

mach_status speculator_finish_draft(speculator *s, double start, mach_err *err) {
    const mach_status status = drafter_finish(&s->drafter, err);
    s->draft_seconds = platform_seconds() - start;
    s->since_draft = 0;
    s->drafted_ahead = status == MACH_OK && s->drafter.step.chained;
    return status;
}

static mach_status run_draft(speculator *s, mach_err *err) {
    const double start = platform_seconds();
    TRY(drafter_begin(&s->drafter, err));
    return speculator_finish_draft(s, start, err);
}

/* ---- A round ---- */

static void propose_without_draft_model(sequence *q) {
    proposals *set = &q->proposals;
    if (set->max_count) {
        int32_t forced[MAX_DRAFT_TOKENS];
        proposals_from_lookup(set, q->tokens, sequence_length(q));
        proposals_from_grammar(set, forced, sequence_jump_forward(q, forced, set->max_count));
    }
    proposals_choose_best(set);
}

static round_plan next_round(speculator *s, sequence *const *decoding, int count) {
    const uint64_t number = s->rounds + 1;
    int phase = (int)(number % EXPLORING_ROUNDS);
    int spare_rows = (s->drafter.backend->max_rows - count) / 2; /* prompts need rows too */
    round_plan r = {.speculator = s,
                    .sequences = decoding,
                    .count = count,
                    .max_drafted = MIN(s->max_rows - 1, spare_rows),
                    .extra_probes = s->extra_probes,
                    .discount = phase == EXPLORING_ROUNDS / 2 ? EXPLORING_DISCOUNT : 0};
    bool uncertain = number % UNCERTAIN_ROUNDS == 0 && cost_model_is_uncertain(&s->costs, count);
    if (!s->block && (phase == 0 || uncertain)) r.max_drafted = 0;
    return r;
}

/* The next round, up to the draft model's pass. It leaves that in the drafter, unless it has run already. */
static round_plan plan_round(speculator *s, sequence *const *decoding, int count) {
    round_plan r = next_round(s, decoding, count);
    drafter_clear(&s->drafter);
    for (int i = 0; i < count; i++) propose_without_draft_model(decoding[i]);
    if (drafter_is_usable(&s->drafter) && r.max_drafted && !s->drafted_ahead) plan_draft(&r);
    return r;
}

/* Allocates every draft token that fits, to find where the ratio peaks; then allocates only that many.
 * Returns whether any got a row. */
static bool choose_draft_counts(round_plan *r) {
    const speculator *s = r->speculator;
    int worthwhile;
    gather_forecasts(r);
    allocate_rows(r, s->draft_rows ? cost_of_draft(&s->costs, s->draft_rows) : 0, r->max_drafted,
                  &worthwhile);
    if (!s->block) allocate_rows(r, 0, worthwhile, &worthwhile);
    for (int i = 0; i < r->count; i++)
        if (s->draft_counts[i]) return true;
    return false;
}

/* A fixed block takes the draft model's proposal, whatever its forecast. */
static void choose_proposal(const speculator *s, proposals *set) {
    if (s->block && proposals_has_new_draft(set))
        proposals_choose(set, PROPOSER_DRAFT);
    else
        proposals_choose_best(set);
}

mach_status speculator_propose(speculator *s, sequence *const *decoding, int count, mach_err *err) {
    if (!s->max_rows) return MACH_OK;
    s->draft_rows = s->drafted_ahead ? s->drafter.step.rows : 0;
    round_plan r = count ? plan_round(s, decoding, count) : (round_plan){0};
    s->drafted_ahead = false;
    if (!count) return MACH_OK;
    s->rounds++;
    s->extra_probes = r.extra_probes;
    s->draft_rows += s->drafter.step.rows;
    if (s->drafter.step.rows) TRY(run_draft(s, err));
    for (int i = 0; i < count && s->draft_rows; i++) choose_proposal(s, &decoding[i]->proposals);
    choose_draft_counts(&r);
    for (int i = 0; i < count; i++) decoding[i]->proposals.count = s->draft_counts[i];
    return MACH_OK;
}

/* The other proposers lost this round, and are taken to have nothing for the next. */
bool speculator_chain_draft(speculator *s, const batch *b, sequence *const *decoding) {
    const int count = b->step.span_count;
    round_plan r = next_round(s, decoding, count);
    if (!drafter_is_usable(&s->drafter) || !r.max_drafted) return false;
    for (int i = 0; i < count; i++) decoding[i]->proposals.forecast = (forecast){0};
    const int block = s->block ? s->block : choose_block_size(&r);
    if (!block) return false;
    lay_out_draft(&r, block, true);
    if (s->drafter.step.span_count < count) return false;
    drafter_chain(&s->drafter, b);
    return drafter_begin(&s->drafter, NULL) == MACH_OK;
}

bool speculator_skip_round(speculator *s, sequence *const *decoding, int count) {
    if (!s->max_rows) return true;
    if (s->draft_rows) return false;
    round_plan r = plan_round(s, decoding, count);
    bool speculates = s->drafter.step.rows || choose_draft_counts(&r);
    s->rounds += !speculates;
    return !speculates;
}

void speculator_observe(speculator *s, const step *decoded, double seconds) {
    if (!s->max_rows) return;
    cost_model_observe(&s->costs, &(round_timing){.sequences = decoded->span_count,
                                                  .rows = decoded->rows,
                                                  .draft_rows = s->draft_rows,
                                                  .seconds = seconds,
                                                  .draft_seconds = s->draft_seconds});
    s->since_draft += cost_of_step(&s->costs, decoded->rows);
}
