/* How well a model predicts a text, and how far its predictions lie from another's. */
#pragma once

#include "backend/backend.h"

typedef struct evaluate_options {
    const char *model, *reference; /* folders; the second may be NULL */
    const char *text;              /* a file */
    int window, tokens;            /* the most in one window, and in all; at least 2 */
    backend_options backend;       /* its device and threads */
} evaluate_options;

/* Means over every token but the first of each window. The last four need a reference. */
typedef struct evaluation {
    int tokens;
    double perplexity, reference_perplexity;
    double divergence, divergence_error; /* KL(reference || model) in nats, and its standard error */
    double agreement;                    /* the share of tokens for which the two have one favourite */
} evaluation;

mach_status evaluate_run(const evaluate_options *options, evaluation *out, mach_error *err);
