/* Finding, adding and removing runs of tokens. */
#include "engine/tree.h"

#include <stdlib.h>

#include "base/number.h"

int common_prefix(const int32_t *a, const int32_t *b, int most) {
    int count = 0;
    while (count < most && a[count] == b[count]) count++;
    return count;
}

node *tree_follow(tree *t, const int32_t *tokens, int count, int *matched) {
    node *n = &t->root;
    for (*matched = 0; *matched == n->end && n->end < count;) {
        node *next = n->child;
        while (next && next->tokens[0] != tokens[n->end]) next = next->sibling;
        if (!next) break;
        n = next;
        *matched += common_prefix(n->tokens, tokens + n->start, MIN(n->end, count) - n->start);
    }
    return n;
}

static void attach(node *n, node *parent) {
    n->parent = parent;
    n->sibling = parent->child;
    parent->child = n;
}

static void detach(node *n) {
    node **link = &n->parent->child;
    while (*link != n) link = &(*link)->sibling;
    *link = n->sibling;
}

static node *add_child(node *parent, const int32_t *own_tokens, int end) {
    size_t bytes = (size_t)(end - parent->end) * sizeof *own_tokens;
    node *n = malloc(sizeof *n + bytes);
    if (!n) return NULL;
    *n = (node){.start = parent->end, .end = end, .tokens = memcpy(n + 1, own_tokens, bytes)};
    attach(n, parent);
    return n;
}

/* Gives the tokens before `position` to a new parent, which it returns. */
static node *split(node *n, int position) {
    node *upper = add_child(n->parent, n->tokens, position);
    if (!upper) return NULL;
    detach(n);
    n->tokens += position - n->start;
    n->start = position;
    attach(n, upper);
    return upper;
}

node *tree_insert(tree *t, const int32_t *tokens, int count) {
    int matched;
    node *n = tree_follow(t, tokens, count, &matched);
    if (matched < n->end) n = split(n, matched);
    if (!n || matched == count) return n;
    n = add_child(n, tokens + matched, count);
    if (n) t->tokens += count - matched;
    return n;
}

void tree_prune(tree *t, node *n) {
    while (n->parent && !n->child && !n->snapshot) {
        node *parent = n->parent;
        detach(n);
        t->tokens -= n->end - n->start;
        free(n);
        n = parent;
    }
}

void node_spell(const node *n, int32_t *tokens) {
    for (; n->parent; n = n->parent)
        memcpy(tokens + n->start, n->tokens, (size_t)(n->end - n->start) * sizeof *tokens);
}
