/* A vision tower's weights as validated, read-only views. Every pointer belongs to the checkpoint. */
#pragma once

#include <math.h>

#include "checkpoint/weights.h"

/* An image is cut into cells of 2 x 2 patches, and each cell becomes one token. */
enum { PATCH_SIDE = 16, CELL_SIDE = 2 * PATCH_SIDE, CELL_PATCHES = 4, COLOURS = 3 };

/* A patch is [colour][frame][y][x]. A still image is both frames of a film. */
enum { PATCH_FRAMES = 2, PATCH_VALUES = COLOURS * PATCH_FRAMES * PATCH_SIDE * PATCH_SIDE };

enum { MAX_TOWER_HEAD_DIM = 128, MAX_TOWER_HIDDEN = 2048 };
#define TOWER_NORM_EPS 1e-6F

typedef struct affine {
    matrix w;          /* plain */
    const float *bias; /* [w.rows] */
} affine;

typedef struct layer_norm {
    const float *weight, *bias; /* [hidden] */
} layer_norm;

typedef struct vision_block {
    layer_norm attention_norm, mlp_norm;
    affine qkv; /* all queries, all keys, then all values */
    affine out, up, down;
} vision_block;

/* Blocks are alike in shape. head_dim is a multiple of 8, and heads * head_dim is hidden. */
typedef struct vision_weights {
    int depth, hidden, heads, head_dim;
    affine patch;     /* [hidden][PATCH_VALUES] */
    matrix positions; /* plain: [grid * grid][hidden] */
    int grid;
    const vision_block *blocks; /* [depth] */
    layer_norm merge_norm;
    affine merge_up, merge_down; /* from a cell's patches, side by side, to the decoder's hidden size */
    size_t bytes;                /* of all that the views show */
    bool mapped;                 /* as in `weights` */

    /* How images are shown to the model. */
    float mean[COLOURS], deviation[COLOURS]; /* of colours from 0 to 1 */
    int least_pixels, most_pixels;
    int32_t start_token, image_token, end_token;
} vision_weights;

/* The approximate GELU is x * sigmoid(gelu_odds(x)). */
SHARED_INLINE float gelu_odds(float x) {
    return 1.5957691F * (x + 0.044715F * x * x * x);
}

SHARED_INLINE float exact_gelu(float x) {
    return 0.5F * x * (1 + erff(x * 0.70710678F));
}
