/* A radix tree over tokens. A node stands for the tokens on the way from the root to its end. */
#pragma once

#include <stdint.h>

typedef struct node node;
struct node {
    node *parent, *child, *sibling;
    int start, end;            /* the positions of its own tokens */
    int32_t *tokens;           /* [end - start] */
    struct snapshot *snapshot; /* the owner's, or NULL; every leaf but the root has one */
};

/* Starts as {0}, and holds no memory once every snapshot has been taken off and its node pruned. */
typedef struct tree {
    node root;
    int64_t tokens; /* in all nodes */
} tree;

int common_prefix(const int32_t *a, const int32_t *b, int most);

/* The last node that `tokens` enter. `*matched` is how many of them the tree holds. */
node *tree_follow(tree *t, const int32_t *tokens, int count, int *matched);

/* The node that ends after `count` tokens, made if need be; NULL when out of memory. Give it a snapshot, or
 * prune it. */
node *tree_insert(tree *t, const int32_t *tokens, int count);

/* Removes the node, and its ancestors, as far as they lead to no snapshot. */
void tree_prune(tree *t, node *n);

/* Writes the node's `end` tokens. */
void node_spell(const node *n, int32_t *tokens);
