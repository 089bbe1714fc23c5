/* One layer at a time on the `cpu` back end, with a view of what its matrices read: for calibration. */
#pragma once

#include "backend/backend.h"

typedef struct cpu_probe {
    void *self;
    /* Shown each row x[w->cols] that `w` multiplies, in the order of the tokens, on the caller's thread. */
    void (*see)(void *self, const matrix *w, const float *x);
} cpu_probe;

/* Takes stream[s->rows][hidden] through one layer, in place. Layer 0 starts from the tokens instead. After
 * the last layer comes one that only shows the head its inputs. The step has no outputs. */
void probe_layer(backend *b, const cpu_probe *probe, const step *s, int layer, float *stream);

struct product;
void probe_show(const cpu_probe *probe, const struct product *p);
