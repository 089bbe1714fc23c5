/* The request fields that chat and text completions share. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>

#include "server/openai.h"

/* Fields, OpenAI's or other servers', that would change the reply and that Mach cannot honour. They pass only
 * when they ask for nothing: null, or one of the `idle` values, as compact JSON. */
static const struct {
    const char *name, *feature, *idle[2];
} unsupported[] = {
    {"tools", "tool calls", {"[]"}},
    {"tool_choice", "tool calls", {"\"none\"", "\"auto\""}},
    {"functions", "tool calls", {"[]"}},
    {"function_call", "tool calls", {"\"none\"", "\"auto\""}},
    {"web_search_options", "web searches", {0}},
    {"modalities", "replies other than text", {"[\"text\"]", "[]"}},
    {"audio", "replies other than text", {0}},
    {"suffix", "insertions before a suffix", {"\"\""}},
    {"structured_outputs", "constrained replies", {0}},
    {"guided_json", "constrained replies", {0}},
    {"guided_regex", "constrained replies", {0}},
    {"guided_choice", "constrained replies", {0}},
    {"guided_grammar", "constrained replies", {0}},
    {"json_schema", "constrained replies", {0}},
    {"grammar", "constrained replies", {"\"\""}},
    {"use_beam_search", "beam searches", {"false"}},
    {"min_tokens", "minimum lengths", {"0"}},
    {"stop_token_ids", "stops other than strings", {"[]"}},
    {"include_stop_str_in_output", "stop strings in the reply", {"false"}},
    {"skip_special_tokens", "control tokens in the text", {"true"}},
    {"prompt_logprobs", "scores other than by echo and logprobs", {0}},
    {"truncate_prompt_tokens", "shortened prompts", {0}},
    {"chat_template", "templates other than the model's", {0}},
    {"add_generation_prompt", "continued messages", {"true"}},
    {"continue_final_message", "continued messages", {"false"}},
};

static bool is_idle(field f, const char *const idle[2]) {
    if (!f.value) return true;
    const char *text = json_object_to_json_string_ext(f.value, JSON_C_TO_STRING_PLAIN);
    for (int i = 0; text && i < 2; i++)
        if (idle[i] && strcmp(text, idle[i]) == 0) return true;
    return false;
}

static mach_status refuse_unsupported(field body) {
    for (size_t i = 0; i < COUNT_OF(unsupported); i++) {
        field f = field_member(body, unsupported[i].name);
        if (!is_idle(f, unsupported[i].idle))
            return REFUSE(f, "must be left out: Mach does not support %s", unsupported[i].feature);
    }
    field format = field_member(body, "response_format");
    if (format.value && !field_equals(field_member(format, "type"), "text"))
        return REFUSE(format, "must be {\"type\":\"text\"}: Mach does not support constrained replies");
    return MACH_OK;
}

mach_status openai_read_setting(field f, const char *name, mach_request *request) {
    if (!f.value) return MACH_OK;
    return field_blame(f, mach_request_set(request, name, field_number(f), &f.error->cause));
}

static mach_status read_stops(field stop, mach_request *request) {
    bool single = field_is(stop, json_type_string);
    if (stop.value && !single && !field_is(stop, json_type_array))
        return REFUSE(stop, "must be a string or an array of strings");
    for (size_t i = 0; i < (single ? 1 : field_count(stop)); i++) {
        field item = single ? stop : field_item(stop, i);
        TRY(field_require(item, json_type_string));
        size_t size;
        const char *text = field_text(item, &size);
        TRY(field_blame(stop, request_add_stop(request, text, size, &stop.error->cause)));
    }
    return MACH_OK;
}

/* -1 unless it is a number in its one plain spelling, so that distinct keys are distinct tokens. */
static int64_t parse_token_id(const char *key) {
    size_t digits = strspn(key, "0123456789");
    bool plain = digits > 0 && digits < 10 && !key[digits] && (key[0] != '0' || digits == 1);
    return plain ? strtoll(key, NULL, 10) : -1;
}

static mach_status read_biases(field biases, mach_request *request) {
    TRY(field_allow(biases, json_type_object));
    if (!biases.value) return MACH_OK;
    json_object_object_foreach(biases.value, key, value) {
        double bias = field_number((field){.value = value});
        TRY(field_blame(biases, request_add_bias(request, parse_token_id(key), bias, &biases.error->cause)));
    }
    return MACH_OK;
}

/* A seed may need all 64 bits, which mach_request_set's double lacks. */
static mach_status read_seed(field seed, mach_request *request) {
    if (!field_is(seed, json_type_int)) return openai_read_setting(seed, "seed", request);
    int64_t value = json_object_get_int64(seed.value);
    request->seed = value < 0 ? (uint64_t)value : json_object_get_uint64(seed.value);
    request->seeded = true;
    return MACH_OK;
}

static mach_status read_sampling(field body, mach_request *request) {
    static const char *const numbers[] = {"temperature",
                                          "top_k",
                                          "top_p",
                                          "min_p",
                                          "n",
                                          "presence_penalty",
                                          "frequency_penalty",
                                          "max_tokens",
                                          "repetition_penalty"};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        TRY(openai_read_setting(field_member(body, numbers[i]), numbers[i], request));
    TRY(openai_read_setting(field_member(body, "max_completion_tokens"), "max_tokens", request));
    field best_of = field_member(body, "best_of");
    if (best_of.value && field_number(best_of) != 1 && field_number(best_of) != request->choices)
        return REFUSE(best_of, "must be left out: Mach returns every choice that it generates");
    TRY(read_seed(field_member(body, "seed"), request));
    TRY(field_flag(field_member(body, "ignore_eos"), &request->ignore_eos));
    TRY(read_stops(field_member(body, "stop"), request));
    return read_biases(field_member(body, "logit_bias"), request);
}

static mach_status name_reply(openai_reply *r, mach_error *err) {
    unsigned long long words[2];
    if (getentropy(words, sizeof words) != 0)
        return FAIL(err, MACH_ERR_IO, "the system gives no random numbers: %s", strerror(errno));
    snprintf(r->id, sizeof r->id, "%s-%016llx%016llx", r->form->id_prefix, words[0], words[1]);
    r->created = (long long)time(NULL);
    return MACH_OK;
}

mach_status openai_begin(exchange *x, field body, const openai_form *form, size_t prompts,
                         openai_reply **out) {
    mach_error *err = &x->error.cause;
    openai_reply *r = calloc(1, sizeof *r + prompts * MAX_CHOICES * sizeof *r->choices);
    if (!r) return FAIL_MEMORY(err);
    x->state = *out = r;
    r->form = form;
    TRY(name_reply(r, err));
    TRY(mach_request_create(x->service->model, &r->request, err));

    TRY(refuse_unsupported(body));
    TRY(read_sampling(body, r->request));
    r->choice_count = (int)prompts * r->request->choices;

    field options = field_member(body, "stream_options");
    TRY(field_flag(field_member(body, "stream"), &x->streamed));
    TRY(field_allow(options, json_type_object));
    TRY(field_flag(field_member(options, "include_usage"), &r->include_usage));
    return field_flag(field_member(body, "return_token_ids"), &r->return_token_ids);
}
