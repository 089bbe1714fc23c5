/* Makes proposals, weighs them, and judges them. */
#include "engine/guesses.h"

static const float LONG_ODDS = 0.6F;

mach_status guesses_open(guesses *g, odds *usual, int longest, mach_error *err) {
    *g = (guesses){.usual = usual};
    return lookup_open(&g->lookup, longest, err);
}

void guesses_close(guesses *g) {
    lookup_close(&g->lookup);
    *g = (guesses){0};
}

static proposal *start_proposal(guesses *g, proposer by) {
    g->proposals[by].next = g->proposals[by].count = 0;
    return &g->proposals[by];
}

static void propose(proposal *p, int32_t token, clue c) {
    p->tokens[p->count] = token;
    p->clues[p->count++] = c;
}

/* A source that runs into the sequence's end goes round again. */
void guesses_look_up(guesses *g, const int32_t *tokens, int length) {
    const lookup *l = &g->lookup;
    lookup_update(&g->lookup, tokens, length);
    proposal *p = start_proposal(g, PROPOSER_LOOKUP);
    for (int i = 0; l->repeated && i < MAX_GUESSES; i++)
        propose(p, tokens[l->source + i % (length - l->source)], clue_of_repeat(l->repeated + i));
}

void guesses_take_forced(guesses *g, const int32_t *tokens, int count) {
    proposal *p = start_proposal(g, PROPOSER_GRAMMAR);
    for (int i = 0; i < count; i++) propose(p, tokens[i], CLUE_FORCED);
}

void guesses_take_draft(guesses *g, const sample_result *results, int count) {
    proposal *p = start_proposal(g, PROPOSER_DRAFT);
    for (int i = 0; i < count; i++) propose(p, results[i].token, clue_of_confidence(results[i].logprob));
}

static void outlook_extend(outlook *o, float chance) {
    float all = o->count ? o->chances[o->count - 1] * chance : chance;
    o->chances[o->count++] = all;
    o->tokens += all;
}

/* Negative numbers are no tokens: a draft whose logits were not finite proposes -1, and a repeat may run into
 * a picture. */
static outlook outlook_of(const guesses *g, proposer which) {
    const proposal *p = &g->proposals[which];
    outlook o = {0};
    for (int i = p->next; i < p->count && o.count < g->room && p->tokens[i] >= 0; i++)
        outlook_extend(&o, odds_chance(&g->own, g->usual, p->clues[i]));
    return o;
}

void guesses_choose(guesses *g, proposer which) {
    g->chosen = which;
    g->outlook = outlook_of(g, which);
}

void guesses_choose_best(guesses *g) {
    guesses_choose(g, 0);
    for (proposer which = 1; which < PROPOSERS; which++)
        if (outlook_of(g, which).tokens > g->outlook.tokens) guesses_choose(g, which);
}

outlook guesses_expect_draft(const guesses *g, int count) {
    outlook o = {0};
    while (o.count < MIN(count, g->room))
        outlook_extend(&o, odds_chance(&g->own, g->usual, CLUE_DEPTH + o.count));
    return o;
}

bool guesses_draft_surprised(const guesses *g, int count) {
    return g->proposals[PROPOSER_DRAFT].next >= count &&
           odds_chance(&g->own, g->usual, CLUE_DEPTH) < LONG_ODDS;
}

static void learn(guesses *g, clue c, bool right) {
    odds_learn(&g->own, c, right);
    odds_learn(g->usual, c, right);
}

void guesses_judge(guesses *g, int32_t token) {
    for (proposer which = 0; which < PROPOSERS; which++) {
        proposal *p = &g->proposals[which];
        if (p->next == p->count) continue;
        bool right = p->tokens[p->next] == token;
        learn(g, p->clues[p->next], right);
        if (which == PROPOSER_DRAFT) learn(g, CLUE_DEPTH + p->next, right);
        if (right)
            p->next++;
        else
            p->count = p->next;
    }
}
