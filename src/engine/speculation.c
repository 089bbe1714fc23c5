/* A round is an optional pass of the draft and then a step. Rows are not free, above all where each brings
 * experts of its own, so a round takes what promises the most tokens for its cost. */
#include "engine/speculation.h"

#include "base/platform.h"

/* A draft that seems not to pay still gets this share of the time, in case the text has changed. */
static const double PROBE_SHARE = 1.0 / 128;
enum { MOST_PROBES = 8 }; /* that may follow, each because the one before came true */

/* Costs are learned only when the size of steps changes. So now and then a round checks no guess, and another
 * takes rows and the draft to be this much cheaper than they seem. */
enum { EXPLORING_ROUNDS = 64, UNSURE_ROUNDS = 3 /* while little is known */ };
static const double EXPLORING_DISCOUNT = 0.5;

static const int BLOCKS[] = {4, 8, MAX_TRIAL}; /* that the draft may run with */

mach_status speculator_open(speculator *s, backend *b, const speculation_options *options, int streams,
                            mach_error *err) {
    *s = (speculator){.block = options->block};
    if (options->off || b->max_trial_rows == 0) return MACH_OK;
    s->most_rows = MIN(b->max_trial_rows, COSTED_ROWS - MAX_SEQUENCES);
    costs_init(&s->costs);
    s->prices = arena_alloc(&s->storage, (size_t)s->most_rows, sizeof *s->prices);
    s->outlooks = arena_alloc(&s->storage, (size_t)streams, sizeof *s->outlooks);
    s->shares = arena_alloc(&s->storage, (size_t)streams, sizeof *s->shares);
    if (!s->prices || !s->outlooks || !s->shares) return FAIL_MEMORY(err);
    return drafter_open(&s->drafter, b, s->most_rows, err);
}

void speculator_close(speculator *s) {
    drafter_close(&s->drafter);
    arena_free(&s->storage);
}

mach_status speculator_admit(speculator *s, sequence *q, mach_error *err) {
    const engine_request *r = &q->generation->request;
    const controller *c = sequence_controller(q);
    if (!s->most_rows || q->shuns_guesses || (c && c->advance && !c->rewind)) return MACH_OK;
    return guesses_open(&q->guesses, &s->usual, r->prompt_count + r->max_tokens, err);
}

/* The reply's last token needs no row, so it is never guessed. */
int speculator_room(const speculator *s, const sequence *q) {
    int left = q->generation->request.max_tokens - q->reply_count;
    return q->guesses.usual ? MIN(s->block ? s->block : MAX_TRIAL, left) - 1 : 0;
}

/* ---- Sharing out rows ---- */

typedef struct round_plan {
    speculator *speculator;
    sequence *const *sequences;
    int count;
    int most_guesses;
    int priced; /* items of `prices` */
    double discount;
} round_plan;

static double price_of(round_plan *r, int guess_count) {
    speculator *s = r->speculator;
    for (; r->priced <= guess_count; r->priced++) {
        double cost = cost_of_step(&s->costs, r->count + r->priced);
        s->prices[r->priced] = r->priced ? cost - r->discount * (cost - s->prices[0]) : cost;
    }
    return s->prices[guess_count];
}

/* Hands out up to `most` rows, each to the likeliest guess that is left in `outlooks`, and counts them in
 * `shares`. Returns the best rate of tokens to cost on the way, and in `*best_count` where that was. */
static double share_rows(round_plan *r, double draft_cost, int most, int *best_count) {
    const outlook *outlooks = r->speculator->outlooks;
    int *shares = r->speculator->shares, trial_room = r->speculator->most_rows;
    memset(shares, 0, (size_t)r->count * sizeof *shares);
    double tokens = r->count, best = tokens / (price_of(r, 0) + draft_cost);
    *best_count = 0;
    for (int given = 1; given <= most; given++) {
        int taker = -1;
        float chance = -1;
        for (int i = 0; i < r->count; i++) {
            bool fits = shares[i] < outlooks[i].count && trial_room >= (shares[i] ? 1 : 2);
            if (fits && outlooks[i].chances[shares[i]] > chance)
                taker = i, chance = outlooks[i].chances[shares[i]];
        }
        if (taker < 0) break;
        trial_room -= shares[taker]++ ? 1 : 2;
        tokens += chance;
        double rate = tokens / (price_of(r, given) + draft_cost);
        if (rate > best) best = rate, *best_count = given;
    }
    return best;
}

static void gather_outlooks(const round_plan *r) {
    for (int i = 0; i < r->count; i++) r->speculator->outlooks[i] = r->sequences[i]->guesses.outlook;
}

/* ---- Drafting ---- */

/* Lays out a pass for as many sequences as fit, and puts what it would promise them in `outlooks`. Unless it
 * is for `all`, it leaves out those that have something better. */
static void lay_out_draft(const round_plan *r, int block, bool all) {
    speculator *s = r->speculator;
    drafter_clear(&s->drafter);
    gather_outlooks(r);
    for (int i = 0; i < r->count; i++) {
        outlook o =
            guesses_expect_draft(&r->sequences[i]->guesses, MIN(block, s->drafter.backend->draft->block) - 1);
        bool wanted = o.count && (all || o.tokens > s->outlooks[i].tokens);
        if (!wanted || s->drafter.step.rows + 1 + o.count > s->most_rows) continue;
        drafter_add(&s->drafter, r->sequences[i], 1 + o.count);
        s->outlooks[i] = o;
    }
}

/* The block that promises the best rate, or 0 if that is without the draft. The first passes are small, since
 * they may prove dear. */
static int choose_block(round_plan *r) {
    const speculator *s = r->speculator;
    int chosen = 0, unused;
    gather_outlooks(r);
    double best = share_rows(r, 0, r->most_guesses, &unused);
    for (size_t i = 0; i < (costs_know_draft(&s->costs) ? COUNT_OF(BLOCKS) : 1); i++) {
        lay_out_draft(r, BLOCKS[i], false);
        if (!s->drafter.step.rows) continue;
        double cost = (1 - r->discount) * cost_of_draft(&s->costs, s->drafter.step.rows);
        double rate = share_rows(r, cost, r->most_guesses, &unused);
        if (rate > best) best = rate, chosen = BLOCKS[i];
    }
    return chosen;
}

static void plan_draft(round_plan *r) {
    speculator *s = r->speculator;
    int block = s->block ? s->block : choose_block(r);
    lay_out_draft(r, block ? block : BLOCKS[0], s->block != 0);
    if (block || !s->drafter.step.rows) return;

    bool due = s->since_draft * PROBE_SHARE >= cost_of_draft(&s->costs, s->drafter.step.rows);
    int promising = 0;
    for (int i = 0; i < s->drafter.step.span_count; i++)
        promising += guesses_draft_surprised(&s->drafter.sequences[i]->guesses, BLOCKS[0] - 1);
    bool underrated = 2 * promising > s->drafter.step.span_count && s->probes < MOST_PROBES;
    s->probes = due ? 0 : s->probes + underrated;
    if (!due && !underrated) drafter_clear(&s->drafter);
}

static mach_status run_draft(const round_plan *r, mach_error *err) {
    speculator *s = r->speculator;
    drafter *d = &s->drafter;
    double start = platform_seconds();
    TRY(drafter_run(d, err));
    s->draft_seconds = platform_seconds() - start;
    s->since_draft = 0;
    for (int i = 0; i < d->step.span_count; i++) {
        if (s->block)
            guesses_choose(&d->sequences[i]->guesses, PROPOSER_DRAFT);
        else
            guesses_choose_best(&d->sequences[i]->guesses);
    }
    return MACH_OK;
}

/* ---- A round ---- */

static void guess_without_draft(sequence *q) {
    guesses *g = &q->guesses;
    if (g->room) {
        int32_t forced[MAX_GUESSES];
        guesses_look_up(g, q->tokens, sequence_length(q));
        guesses_take_forced(g, forced, sequence_foretell(q, forced, g->room));
    }
    guesses_choose_best(g);
}

mach_status speculator_guess(speculator *s, sequence *const *decoding, int count, mach_error *err) {
    if (!s->most_rows) return MACH_OK;
    drafter_clear(&s->drafter);
    if (!count) return MACH_OK;
    const backend *b = s->drafter.backend;
    int turn = (int)(++s->rounds % EXPLORING_ROUNDS);
    int spare_rows = (b->max_rows - count) / 2; /* prompts need rows too */
    round_plan r = {s, decoding, count, .most_guesses = MIN(s->most_rows - 1, spare_rows),
                    .discount = turn == EXPLORING_ROUNDS / 2 ? EXPLORING_DISCOUNT : 0};
    bool unsure = s->rounds % UNSURE_ROUNDS == 0 && costs_are_unsure(&s->costs, count);
    if (!s->block && (turn == 0 || unsure)) r.most_guesses = 0;

    for (int i = 0; i < count; i++) guess_without_draft(decoding[i]);
    if (b->draft && r.most_guesses) plan_draft(&r);
    int draft_rows = s->drafter.step.rows, worthwhile;
    if (draft_rows) TRY(run_draft(&r, err));

    /* Every guess that fits; and then again, only as far as they pay. */
    gather_outlooks(&r);
    share_rows(&r, draft_rows ? cost_of_draft(&s->costs, draft_rows) : 0, r.most_guesses, &worthwhile);
    if (!s->block) share_rows(&r, 0, worthwhile, &worthwhile);
    for (int i = 0; i < count; i++) decoding[i]->guesses.count = s->shares[i];
    return MACH_OK;
}

void speculator_observe(speculator *s, const step *decoded, double seconds) {
    if (!s->most_rows) return;
    costs_learn(&s->costs, &(round_timing){decoded->span_count, decoded->rows, s->drafter.step.rows, seconds,
                                           s->draft_seconds});
    s->since_draft += cost_of_step(&s->costs, decoded->rows);
}
