/* Scoring a row's candidates, and the greedy walk. */
#include "model/selector.h"

_Static_assert((int)MAX_CANDIDATES <= (int)MAX_TOP_LOGPROBS, "a row's top tokens are its candidates");

/* In LANES independent sums, which vectorise: a GPU stands idle during the walk. */
static float dot(const float *a, const float *b, int count) {
    enum { LANES = 16 };
    float sums[LANES] = {0}, total = 0;
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++) sums[lane] += a[i + lane] * b[i + lane];
    for (; i < count; i++) total += a[i] * b[i];
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    return total;
}

void selector_score(const selector_weights *w, int32_t previous, const float *gate, const sample_result *row,
                    float *scores) {
    const int rank = w->predecessor.cols;
    float query[MAX_SELECTOR_RANK], key[MAX_SELECTOR_RANK];
    matrix_row(&w->predecessor, previous, query);
    for (int r = 0; r < rank; r++) query[r] *= gate[r];
    for (int i = 0; i < w->candidates; i++) {
        scores[i] = row->top[i].logprob;
        if (row->top[i].token < 0) continue; /* the vocabulary has fewer tokens, and that is -infinity */
        matrix_row(&w->successor, row->top[i].token, key);
        scores[i] += dot(query, key, rank);
    }
}

/* Returns the row's new token. */
static int32_t choose(const selector_weights *w, int32_t previous, const float *gate, sample_result *row) {
    float scores[MAX_CANDIDATES] = {0}, total = 0;
    selector_score(w, previous, gate, row, scores);
    int best = 0;
    for (int i = 1; i < w->candidates; i++)
        if (scores[i] > scores[best]) best = i;
    for (int i = 0; i < w->candidates; i++) total += expf(scores[i] - scores[best]);
    row->logprob = -logf(total);
    return isfinite(total) ? row->top[best].token : -1;
}

void selector_walk(const selector_weights *w, int32_t anchor, const float *gates, sample_result *rows,
                   int count) {
    int32_t previous = anchor;
    for (sample_result *row = rows; row < rows + count; row++, gates += w->predecessor.cols)
        previous = row->token = previous >= 0 && row->token >= 0 ? choose(w, previous, gates, row) : -1;
}
