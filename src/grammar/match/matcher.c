/* A matcher: a position in a grammar, and the masks for it. */
#include <stdlib.h>
#include <string.h>

#include "base/number.h"
#include "grammar/cache.h"
#include "grammar/match/text.h"
#include "grammar/match/walk.h"

enum { MEMOS = 8, MEMO_FRAMES = 128 };

/* A recent mask. Inside a string, the same few states come again and again. */
typedef struct memo {
    uint64_t used; /* when */
    uint32_t count;
    frame frames[MEMO_FRAMES];
} memo;

struct matcher {
    const vocabulary *vocabulary;
    position position;
    state view, marked;
    walk walk;
    uint64_t clock;
    memo memos[MEMOS];
    uint32_t masks[]; /* [MEMOS][mask_words] */
};

mach_status matcher_open(const grammar *g, matcher **out, mach_error *err) {
    const vocabulary *v;
    TRY(cache_vocabulary(g->cache, &v, err));
    matcher *m = malloc(sizeof *m + MEMOS * v->mask_words * sizeof *m->masks); /* most is never touched */
    if (!m) return FAIL_MEMORY(err);
    m->vocabulary = v;
    m->clock = 0;
    memset(m->memos, 0, sizeof m->memos);
    position_start(&m->position, g->rules, g->start, 0);
    *out = m;
    return MACH_OK;
}

void matcher_close(matcher *m) {
    free(m);
}

bool matcher_feed(matcher *m, const char *bytes, size_t size) {
    return position_feed(&m->position, bytes, size);
}

static void copy_state(state *to, const state *from) {
    to->count = from->count;
    memcpy(to->items, from->items, from->count * sizeof(frame));
}

void matcher_mark(matcher *m) {
    copy_state(&m->marked, &m->position.now);
}

void matcher_rewind(matcher *m) {
    copy_state(&m->position.now, &m->marked);
}

bool matcher_advance(matcher *m, int32_t token) {
    const tokenizer *t = m->vocabulary->tokenizer;
    if (vocabulary_is_end(m->vocabulary, token)) return position_may_end(&m->position);
    if (token < 0 || token >= tokenizer_size(t) || tokenizer_is_special(t, token)) return false;
    size_t size;
    const char *bytes = tokenizer_bytes(t, token, &size);
    return size > 0 && matcher_feed(m, bytes, size);
}

/* A thread's innermost rule, if that is a text. */
static const rule *text_of(const matcher *m, const frame *thread) {
    const rule *r = thread->length ? &m->position.rules[thread[thread->length].rule] : NULL;
    return r && rule_is_text(r) ? r : NULL;
}

/* The state as far as one token can see: without the greatest lengths that none could reach. */
static frames take_view(matcher *m) {
    const state *now = &m->position.now;
    copy_state(&m->view, now);
    for (frame *t = m->view.items; t < m->view.items + now->count; t += 1 + t->length) {
        const rule *r = text_of(m, t);
        if (r && t[t->length].room > m->vocabulary->longest + r->text.automaton->farthest)
            t[t->length].room = UNBOUNDED;
    }
    return frames_of(&m->view);
}

static horizon horizon_of(const matcher *m, frames view) {
    horizon all = {0, true};
    for (const frame *t = view.items; t < view.items + view.count; t += 1 + t->length) {
        const rule *r = text_of(m, t);
        horizon one = r ? text_horizon(r, t[t->length], MAX_PLAIN_CHARACTERS) : (horizon){0};
        if (one.characters == MAX_PLAIN_CHARACTERS) return (horizon){one.characters, true};
        all = (horizon){MAX(all.characters, one.characters), all.sharp && one.sharp};
    }
    return all;
}

static bool is_empty(const uint32_t *mask, size_t words) {
    return mask[0] == 0 && memcmp(mask, mask + 1, (words - 1) * sizeof *mask) == 0;
}

static void make_mask(matcher *m, frames view, uint32_t *mask) {
    const vocabulary *v = m->vocabulary;
    horizon plain = horizon_of(m, view);
    memcpy(mask, v->plain_masks + plain.characters * v->mask_words, v->mask_words * sizeof *mask);
    walk_start(&m->walk, m->position.rules, view);
    walk_trie(&m->walk, &v->others, mask);
    if (!plain.sharp) walk_trie(&m->walk, &v->plain, mask);

    /* The mask can be empty only if the vocabulary lacks a byte. */
    if (position_may_end(&m->position) || is_empty(mask, v->mask_words))
        for (int i = 0; i < v->end_count; i++) mask_allow(mask, v->end_tokens[i]);
}

void matcher_mask(matcher *m, uint32_t *mask) {
    frames view = take_view(m);
    if (view.count > MEMO_FRAMES) {
        make_mask(m, view, mask);
        return;
    }
    size_t words = m->vocabulary->mask_words, size = view.count * sizeof(frame), slot = 0;
    bool known = false;
    for (size_t i = 0; i < MEMOS && !known; i++) {
        known = m->memos[i].count == view.count && memcmp(m->memos[i].frames, view.items, size) == 0;
        if (known || m->memos[i].used < m->memos[slot].used) slot = i;
    }
    if (!known) {
        m->memos[slot].count = view.count;
        memcpy(m->memos[slot].frames, view.items, size);
        make_mask(m, view, m->masks + slot * words);
    }
    m->memos[slot].used = ++m->clock;
    memcpy(mask, m->masks + slot * words, words * sizeof *mask);
}
