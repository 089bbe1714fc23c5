/* RoPE's frequencies, as transformers computes them from a config. */
#include <math.h>

#include "checkpoint/families/family.h"

enum { DEFAULT_BASE = 10000 };

/* Llama 3.1 slows the long waves by `factor`, keeps the short ones, and blends those between. */
static void scale_rope_llama3(const section *s, const section *rope, model_config *c) {
    float factor = section_number(rope, "factor", REQUIRED, 1, 1e9);
    float low = section_number(rope, "low_freq_factor", REQUIRED, 1e-9, 1e9);
    float high = section_number(rope, "high_freq_factor", REQUIRED, low, 1e9);
    const char *key = "original_max_position_embeddings";
    float trained = (float)section_size(section_with(key, s, rope), key, c->max_positions, INT_MAX);
    for (int i = 0; i < c->rotary_dim / 2; i++) {
        float frequency = c->rope_frequency[i];
        float turns = trained / ((float)(2 * M_PI) / frequency);
        float kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
        c->rope_frequency[i] = (1 - kept) * frequency / factor + kept * frequency;
    }
}

/* The dimension pair whose wave turns so many times over the context that the model was trained on. */
static double pair_that_turns(double turns, double trained, double base, int rotary_dim) {
    return rotary_dim * log(trained / (2 * M_PI * turns)) / (2 * log(base));
}

/* YaRN blends by a pair's index instead, and sharpens attention to make up for the longer context. */
static void scale_rope_yarn(const section *s, const section *rope, double base, model_config *c) {
    section_require(rope, "mscale_all_dim", "0");
    float factor = section_number(rope, "factor", REQUIRED, 1, 1e9);
    const char *key = "original_max_position_embeddings";
    int trained = section_size(section_with(key, s, rope), key, c->max_positions, INT_MAX);
    double low =
        pair_that_turns(section_number(rope, "beta_fast", 32, 1e-9, 1e9), trained, base, c->rotary_dim);
    double high =
        pair_that_turns(section_number(rope, "beta_slow", 1, 1e-9, 1e9), trained, base, c->rotary_dim);
    bool whole = section_flag(rope, "truncate", true);
    low = fmax(whole ? floor(low) : low, 0);
    high = fmin(whole ? ceil(high) : high, c->rotary_dim - 1);
    for (int i = 0; i < c->rotary_dim / 2; i++) {
        float slowed = (float)fmin(fmax((i - low) / fmax(high - low, 1e-3), 0), 1);
        c->rope_frequency[i] *= 1 - slowed + slowed / factor;
    }
    c->rope_gain = section_number(rope, "attention_factor", 1 + 0.1 * logf(factor), 0.01, 100);
    /* Qwen's instructions add YaRN to a config and leave max_position_embeddings as it was. */
    c->max_positions = MAX(c->max_positions, (int)fmin((double)trained * factor, MAX_POSITIONS));
}

/* M-RoPE gives an image token three position ids. The pairs take turns among them, until a later one has had
 * its share.
 */
static void read_rope_axes(const section *rope, model_config *c) {
    int shares[ROPE_AXES] = {11, 11, 10};
    json_object *list = json_member(rope->object, "mrope_section");
    if (json_object_is_type(list, json_type_array) && json_object_array_length(list) == ROPE_AXES)
        for (int i = 0; i < ROPE_AXES; i++)
            shares[i] = json_object_get_int(json_object_array_get_idx(list, i));
    else if (list)
        section_reject(rope, "mrope_section", "a list of three numbers");
    for (int i = 0; i < c->rotary_dim / 2; i++)
        c->rope_axis[i] = i / ROPE_AXES < shares[i % ROPE_AXES] ? i % ROPE_AXES : 0;
}

/* Is `s` itself if the file lacks it. It may be set by layer type. */
static section rope_member(const section *s, const char *key) {
    const section rope = section_member(s, key);
    return rope.object == s->object ? rope : section_member(&rope, "full_attention");
}

static float read_base(const section *s, const section *rope) {
    return section_number(section_with("rope_theta", rope, s), "rope_theta", DEFAULT_BASE, 1, 1e30);
}

/* transformers 5 keeps everything in rope_parameters. Before it, the base and the share stood outside, and
 * the rest in rope_scaling, which still wins where a file has both. So to add YaRN to a newer file in the
 * older way, as model cards advise, would put the default in place of the model's base. */
static section find_rope(const section *s) {
    const section older = rope_member(s, "rope_scaling");
    const section newer = rope_member(s, "rope_parameters");
    if (older.object == s->object) return newer;
    if (read_base(s, &older) == DEFAULT_BASE && read_base(s, &newer) != DEFAULT_BASE)
        FAULT(s->fault, MACH_ERR_FORMAT,
              "%s: rope_scaling hides the rope_theta in rope_parameters; move its settings there", s->file);
    return older;
}

void read_rope(const section *s, rope_traits traits, model_config *c) {
    const section rope = find_rope(s);

    const char *share_key = "partial_rotary_factor";
    const section *owner = section_with(share_key, &rope, s);
    double share = section_number(owner, share_key, traits.partial_factor ? traits.partial_factor : 1, 0, 1);
    if (!traits.partial_factor && share != 1) section_refuse(owner, share_key, "1 in this architecture");
    c->rotary_dim = (int)(c->head_dim * share);
    if (c->rotary_dim == 0 || c->rotary_dim % 2 != 0)
        section_reject(s, "head_dim",
                       "such that an even number of dimensions rotate, with partial_rotary_factor");

    if (traits.multimodal) read_rope_axes(&rope, c);
    c->rope_gain = 1;
    float base = read_base(s, &rope);
    for (int i = 0; i < c->rotary_dim / 2; i++) {
        double exponent = (float)(2 * i) / (float)c->rotary_dim;
        c->rope_frequency[i] = 1 / (float)pow(base, exponent);
    }

    const char *type_key = json_member(rope.object, "rope_type") ? "rope_type" : "type";
    json_object *value = rope.object == s->object ? NULL : json_member(rope.object, type_key);
    const char *type = value ? json_object_get_string(value) : "default";
    if (strcmp(type, "linear") == 0) {
        float factor = section_number(&rope, "factor", REQUIRED, 1, 1e9);
        for (int i = 0; i < c->rotary_dim / 2; i++) c->rope_frequency[i] /= factor;
    } else if (strcmp(type, "llama3") == 0) {
        scale_rope_llama3(s, &rope, c);
    } else if (strcmp(type, "yarn") == 0) {
        scale_rope_yarn(s, &rope, base, c);
    } else if (strcmp(type, "default") != 0) {
        section_refuse(&rope, type_key, "the rope types default, linear, llama3 and yarn");
    }
}
