/* Divides a step's attention into tasks, so that it fills the GPU. No result depends on how. */
#pragma once

#include "backend/cuda/model.h"

typedef struct attention_planner {
    const device_decoder *decoder;
    const device_queue *queue;
    int rows;  /* in the step */
    int slots; /* for partial sums */
    bool chained;
    bool drafting;
    bool use_graph;
} attention_planner;

/* The most tasks that a step can have. */
size_t attention_task_bound(const step *s, const model_config *c, int slots);

/* Fills in each span's `attention`. Returns the slots that they use. */
int attention_plan_spans(const attention_planner *p, device_span *spans, int count);

/* Writes the tasks of the spans that were given this tile, and returns their number. */
int attention_list_tasks(const attention_planner *p, const device_span *spans, int count, query_tile tile,
                         attention_task *tasks);
